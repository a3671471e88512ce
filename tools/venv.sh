# shellcheck shell=bash
# Keeps the checkout's .venv in step with the pins. Source it, then call:
#
#   need_debian PACKAGE...   install those of these Debian packages that are missing
#   need_lab_daemons         install the lab's, without starting or enabling any
#   need_machine             install what the emulated machine needs
#   machine_obstacle         print why that machine cannot run here, if it cannot
#   lab_obstacle             print why the lab cannot run here, if it cannot
#   need_libvirt_headers     install what building libvirt-python takes
#   use_venv SET...          install requirements/SET.txt and this package, and put
#                            .venv first on PATH
#
# Nothing else here writes to standard output, which belongs to the caller's results.

root=$(cd -- "$(dirname -- "${BASH_SOURCE[0]}")/.." >/dev/null && pwd -P)
venv=$root/.venv
stamps=$venv/stamps

say() {
    printf '%s: %s\n' "${0##*/}" "$*" >&2
}

die() {
    say "$@"
    exit 1
}

_missing() {
    local package
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            echo "$package"
    done
}

need_debian() {
    local missing as_root=()
    mapfile -t missing < <(_missing "$@")
    ((${#missing[@]})) || return 0
    command -v apt-get >/dev/null ||
        die "install this system's equivalent of Debian's ${missing[*]}"
    if ((EUID != 0)); then
        # sudo may ask for a password only where someone can type it.
        sudo -n true 2>/dev/null || { [[ -t 0 ]] && command -v sudo >/dev/null && sudo -v; } ||
            die "packages are missing; as root, run: apt-get install ${missing[*]}"
        as_root=(sudo)
    fi
    say "installing Debian packages: ${missing[*]}"
    local apt=("${as_root[@]}" env DEBIAN_FRONTEND=noninteractive
        apt-get -qq -o DPkg::Lock::Timeout=300)
    # One unreachable source fails the update, though the others may be enough.
    "${apt[@]}" update >&2 || true
    "${apt[@]}" install --no-install-recommends --no-remove "${missing[@]}" >&2 </dev/null ||
        die "apt-get could not install ${missing[*]}"
}

lab_obstacle() {
    if ((EUID != 0)); then
        echo "the lab needs root, to make its namespaces"
    elif ! unshare --mount --net --pid --fork true 2>/dev/null; then
        echo "the lab needs namespaces, which this machine or container does not allow"
    fi
}

machine_obstacle() {
    if [[ $(uname -m) != x86_64 ]] || ! grep -qs '^12\.' /etc/debian_version; then
        echo "the emulated machine runs this system's programs, and needs Debian 12 on x86-64"
    elif ((EUID != 0)); then
        echo "the emulated machine needs root, since its sudo must belong to root"
    fi
}

need_machine() {
    need_debian qemu-system-x86 cpio e2fsprogs
    # Its own packages are downloaded, which takes apt's lists.
    apt-cache show linux-image-amd64 &>/dev/null || apt-get -qq update >&2
}

need_lab_daemons() {
    local packages=(iproute2 procps mariadb-server rabbitmq-server
        fence-agents snmp openssh-server openssl redis-server prometheus
        glusterfs-server glusterfs-client qemu-system-x86 qemu-utils
        libvirt-daemon libvirt-daemon-driver-qemu libvirt-clients
        ceph-mon ceph-mgr ceph-osd ceph-common python3-rbd qemu-block-extra
        openvswitch-switch openssh-client iputils-ping
        cpio dosfstools mtools syslinux syslinux-common chromium chromium-driver)
    [[ -n $(_missing "${packages[@]}") ]] || return 0
    # Debian starts a daemon as it installs it, and at each boot. It does neither if
    # the policy forbids it and systemd's folders are not the real ones.
    # shellcheck disable=SC2016
    unshare --mount bash -c '
        source "$0/tools/venv.sh"
        for folder in /run/systemd/system /etc/systemd/system /etc/rc?.d; do
            [[ ! -d $folder ]] || mount -t tmpfs tmpfs "$folder" || exit
        done
        policy=/usr/sbin/policy-rc.d forbid=/var/tmp/policy-rc.d.$$
        if [[ ! -e $policy ]]; then
            # Only something to mount on. Left behind, it would change nothing.
            trap "umount $policy; rm $policy" EXIT
            printf "#!/bin/sh\nexit 0\n" | install /dev/stdin "$policy"
        fi
        printf "#!/bin/sh\nexit 101\n" | install /dev/stdin "$forbid"
        mount --bind "$forbid" "$policy" && rm "$forbid" || exit
        need_debian "$@"' "$root" "${packages[@]}"
}

need_libvirt_headers() {
    # Asking for the tools and not for Debian's names lets other systems pass.
    local python include packages=()
    _is_current test && return
    python=$(_base_python) || exit
    include=$("$python" -c 'import sysconfig; print(sysconfig.get_path("include"))')
    command -v cc >/dev/null && cc -E - <<<'#include <stdio.h>' &>/dev/null ||
        packages+=(gcc libc6-dev)
    pkg-config --exists libvirt 2>/dev/null || packages+=(pkg-config libvirt-dev)
    [[ -e $include/Python.h ]] || packages+=(python3-dev)
    _can_get_pip "$python" || packages+=(python3-venv)
    need_debian "${packages[@]}"
}

use_venv() {
    _is_ready "$@" || (_update "$@") >&2 || exit
    export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
    # The install compiles nothing, and Nova takes many seconds to compile.
    unset PYTHONDONTWRITEBYTECODE
}

_base_python() {
    # Distributions optimise theirs with a profile, which pyenv does not by default.
    local python=/usr/bin/python3.11
    _can_get_pip "$python" || python=$(command -v python3.11 || echo python3)
    python=${PYTHON:-$python}
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null ||
        die "$python is not Python 3.11 or later; set PYTHON to one that is"
    echo "$python"
}

_can_get_pip() {
    "$1" -c 'import ensurepip' 2>/dev/null || "$1" -m pip --version &>/dev/null
}

# A stamp holds the digest of what its step was last finished for. The checkout's
# path is part of that, because a virtual environment cannot be moved.
_digest() {
    {
        echo "$root"
        case $1 in
        venv) ;;
        package) cat "$root/setup.cfg" ;;
        *) cat "$root/requirements/demo.txt" "$root/requirements/$1.txt" ;;
        esac
    } | sha256sum
}

_is_current() {
    [[ -x $venv/bin/python && ! -e $stamps/unfinished && -e $stamps/$1 &&
        $(<"$stamps/$1") == "$(_digest "$1")" ]]
}

_is_ready() {
    local step
    for step in "$@" package; do
        _is_current "$step" || return 1
    done
}

_pip_install() {
    # pip can take a half-written package for a whole one, so the mark stays until
    # it is done, and whoever finds the mark starts afresh.
    touch "$stamps/unfinished"
    # Without isolation, builds use the pinned setuptools. Compiling on import is
    # quicker than compiling all, since little of it is ever imported.
    "$venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps \
        --no-compile --use-pep517 --no-build-isolation "$@" ||
        die "pip failed; fix the cause shown above and run this again"
    rm "$stamps/unfinished"
}

_create() {
    local python
    python=$(_base_python) || exit
    _can_get_pip "$python" || need_debian python3-venv
    say "creating $venv"
    if "$python" -c 'import ensurepip' 2>/dev/null; then
        "$python" -m venv --clear "$venv"
    else
        "$python" -m venv --clear --without-pip "$venv" &&
            "$python" -m pip --python "$venv/bin/python" install --quiet pip
    fi || die "$python cannot create $venv"
    mkdir "$stamps"
    _pip_install "$(grep '^setuptools==' "$root/requirements/demo.txt")"
    _digest venv >"$stamps/venv"
}

# Runs in a subshell, whose end releases the lock.
_update() {
    local set digest
    [[ -w $root ]] || die "$root is not writable, so .venv cannot be made there"
    exec 9>"$root/.venv.lock" || exit
    flock --nonblock 9 || { say "waiting for another install" && flock 9; } || exit
    _is_current venv || _create
    for set; do
        _is_current "$set" && continue
        say "installing requirements/$set.txt"
        digest=$(_digest "$set")
        rm -f "$stamps/package"
        _pip_install --requirement "$root/requirements/$set.txt"
        echo "$digest" >"$stamps/$set"
    done
    _is_current package && return
    digest=$(_digest package)
    # Metadata that an earlier build left here would hide new entry points.
    rm -rf "$root/nova_uniserver.egg-info"
    _pip_install --editable "$root"
    "$venv/bin/python" -m pip check --disable-pip-version-check ||
        die "the pins do not fit setup.cfg; run tools/pin.py, or remove .venv"
    echo "$digest" >"$stamps/package"
}
