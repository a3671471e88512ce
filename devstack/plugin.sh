# shellcheck shell=bash
# devstack sources this once for each phase, after `settings`.

_uniserver_xtrace=$(shopt -po xtrace || true)
set +o xtrace
# shellcheck source=devstack/lib/checks
source "$UNISERVER_DIR/devstack/lib/checks"
# shellcheck source=devstack/lib/credentials
source "$UNISERVER_DIR/devstack/lib/credentials"
# shellcheck source=devstack/lib/dashboard
source "$UNISERVER_DIR/devstack/lib/dashboard"
# shellcheck source=devstack/lib/injector
source "$UNISERVER_DIR/devstack/lib/injector"
# shellcheck source=devstack/lib/options
source "$UNISERVER_DIR/devstack/lib/options"
# shellcheck source=devstack/lib/package
source "$UNISERVER_DIR/devstack/lib/package"
# shellcheck source=devstack/lib/recovery
source "$UNISERVER_DIR/devstack/lib/recovery"
# shellcheck source=devstack/lib/tempest
source "$UNISERVER_DIR/devstack/lib/tempest"
# shellcheck source=devstack/lib/units
source "$UNISERVER_DIR/devstack/lib/units"
$_uniserver_xtrace

function uniserver_configure {
    # It edits nova.conf in the background, and one of two edits would be lost.
    async_wait configure_neutron_nova
    sudo install -d -o "$STACK_USER" "$UNISERVER_DATA_DIR"
    if is_service_enabled keystone; then
        uniserver_create_user
    fi
    if is_service_enabled n-sch; then
        uniserver_configure_scheduler
        uniserver_write_scheduler_password
        uniserver_configure_recovery
    fi
    if [[ -n $(uniserver_compute_units) ]]; then
        uniserver_configure_host
        uniserver_make_state_directories
        uniserver_configure_injector
    fi
    uniserver_switch_units
    uniserver_enable_panel
}

function uniserver_undo {
    # First, or a service would write its state again as it stops.
    uniserver_restore_units
    uniserver_remove_recovery
    uniserver_remove_scheduler_password
    uniserver_remove_options
    uniserver_unconfigure_tempest
    uniserver_disable_panel
    uniserver_remove_state
    sudo rm -rf -- "$UNISERVER_DATA_DIR"
}

case "$1 ${2:-}" in
    "stack pre-install")
        uniserver_check_settings
        ;;
    "stack install")
        echo_summary "Installing nova-uniserver"
        uniserver_install
        uniserver_install_fence_agents
        uniserver_offer_tempest_plugin
        ;;
    "stack post-config")
        echo_summary "Configuring nova-uniserver"
        uniserver_configure
        ;;
    "stack extra")
        uniserver_check_units
        uniserver_record_hosts
        uniserver_start_recovery
        ;;
    "stack test-config")
        uniserver_configure_tempest
        ;;
    "unstack "*)
        uniserver_undo
        ;;
    "clean "*)
        uniserver_undo
        uniserver_uninstall
        ;;
esac
