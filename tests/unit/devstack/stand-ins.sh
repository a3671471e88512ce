# shellcheck shell=bash
# The least of devstack that the plug-in needs. Every path is under $ROOT, and what
# would touch the machine is only noted in $ROOT/calls.
# shellcheck disable=SC2034  # The plug-in reads the variables.

DATA_DIR=$ROOT/data
NOVA_BIN_DIR=$DATA_DIR/venv/bin
NOVA_STATE_PATH=$DATA_DIR/nova
NOVA_CONF_DIR=$ROOT/etc
NOVA_CONF=$NOVA_CONF_DIR/nova.conf
NOVA_CPU_CONF=$NOVA_CONF_DIR/nova-cpu.conf
NOVA_FAKE_CONF=$NOVA_CONF_DIR/nova-fake.conf
PLACEMENT_CONF=$ROOT/etc/placement.conf
NEUTRON_CONF=$ROOT/etc/neutron.conf
GLANCE_API_CONF=$ROOT/etc/glance.conf
CINDER_CONF=$ROOT/etc/cinder.conf
TEMPEST_CONFIG=$ROOT/etc/tempest.conf
SSL_BUNDLE_FILE=$DATA_DIR/ca-bundle.pem
SYSTEMD_DIR=$ROOT/systemd
SYSTEMCTL=systemctl
STACK_USER=$UID
PYTHON3_VERSION=3
REGION_NAME=RegionOne
SERVICE_DOMAIN_NAME=Default
SERVICE_PROJECT_NAME=service

note() { echo "$*" >>"$ROOT/calls"; }
sudo() { "$@"; }
define_plugin() { :; }
echo_summary() { :; }
warn() { echo "WARNING ${*:2}" >&2; }
die() {
    echo "ERROR ${*:2}" >&2
    exit 1
}
async_wait() { note async_wait "$@"; }
setup_develop() { note setup_develop "$@" in "${PIP_VIRTUAL_ENV:-system}"; }
pip_uninstall() { note pip_uninstall "$@" in "${PIP_VIRTUAL_ENV:-system}"; }
is_ubuntu() { true; }
install_package() { note install_package "$@"; }
get_or_create_user() { note user "$@"; }
get_or_add_user_project_role() { note role "$@"; }

is_service_enabled() {
    local service
    for service; do
        [[ ,$ENABLED_SERVICES, != *,"${service/#n-cpu-*/n-cpu}",* ]] || return 0
    done
    return 1
}

enable_service() {
    [[ ,${DISABLED_SERVICES:-}, == *,"$1",* ]] || ENABLED_SERVICES+=,$1
}

run_process() {
    if is_service_enabled "$1"; then
        note run_process "$1"
        iniset "$SYSTEMD_DIR/devstack@$1.service" Service ExecStart "$2"
    fi
}

stop_process() {
    if is_service_enabled "$1"; then
        note stop_process "$1"
    fi
}

trueorfalse() {
    case ${!2,,} in
        true | yes) echo True ;;
        false | no) echo False ;;
        *) echo "$1" ;;
    esac
}

iniget() {
    awk -v group="[$2]" -v start="$3 = " '
        /^\[/ { inside = $0 == group }
        inside && index($0, start) == 1 { print substr($0, length(start) + 1) }' "$1"
}

ini_has_option() { [[ -n $(iniget "$@") ]]; }

inidelete() {
    awk -v group="[$2]" -v start="$3 = " '
        /^\[/ { inside = $0 == group }
        !inside || index($0, start) != 1' "$1" >"$1.new"
    mv "$1.new" "$1"
}

iniadd() {
    grep -qsxF "[$2]" "$1" || echo "[$2]" >>"$1"
    LINE="$3 = $4" awk -v group="[$2]" '1; $0 == group { print ENVIRON["LINE"] }' \
        "$1" >"$1.new"
    mv "$1.new" "$1"
}

iniset() {
    touch "$1"
    inidelete "$@"
    iniadd "$@"
}

write_unit() {
    iniset "$SYSTEMD_DIR/devstack@$1.service" Service ExecStart "$NOVA_BIN_DIR/$2"
}

# What devstack does between post-config and extra.
start_nova() {
    local i
    if is_service_enabled n-sch; then
        write_unit n-sch "nova-scheduler --config-file $NOVA_CONF"
    fi
    cp "$NOVA_CONF" "$NOVA_CPU_CONF"
    if ! is_service_enabled n-cpu; then
        return 0
    elif [[ $VIRT_DRIVER != fake ]]; then
        write_unit n-cpu "nova-compute --config-file $NOVA_CPU_CONF"
        return
    fi
    for ((i = 1; i <= NUMBER_FAKE_NOVA_COMPUTE; i++)); do
        iniset "$NOVA_FAKE_CONF-$i" DEFAULT host "$HOSTNAME$i"
        iniset "$NOVA_FAKE_CONF-$i" DEFAULT state_path "$NOVA_STATE_PATH/$HOSTNAME$i"
        write_unit "n-cpu-$i" \
            "nova-compute --config-file $NOVA_CPU_CONF --config-file $NOVA_FAKE_CONF-$i"
    done
}

run_phase() {
    # shellcheck source=/dev/null
    source "$CHECKOUT/devstack/plugin.sh" "$@"
}

stack() {
    run_phase stack pre-install
    run_phase stack install
    run_phase stack post-config
    start_nova
    run_phase stack extra
    run_phase stack test-config
}

# shellcheck source=/dev/null
source "$CHECKOUT/devstack/settings"
