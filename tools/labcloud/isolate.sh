#!/usr/bin/env bash
# Runs first in a new node, and gives it its own view of the machine.
set -euo pipefail
name=$1 home=$2 root=$3

# Outside a node this would cover the machine's own directories.
[[ $(tr '\0' ' ' </proc/1/cmdline) == "uniserver-lab $home $name "* ]]

hostname "$name"
ip link set lo up
umount --recursive --lazy /sys
mount -t sysfs sysfs /sys

mount -t tmpfs -o mode=755,size=64G tmpfs /run
mkdir /run/lock /run/home /run/root
mount --bind "$home" /run/home
mount --bind "$root" /run/root
for top in etc var; do
    mkdir -p "/run/$top"/{upper,work}
    mount -t overlay overlay \
        -o "lowerdir=/$top,upperdir=/run/$top/upper,workdir=/run/$top/work" "/$top"
done
# These two may lie under /var, and what is written there must be seen outside.
mount --bind /run/root "$root"
mount --bind /run/home "$home"

mount -t tmpfs -o mode=755 tmpfs /dev
mkdir /dev/net
while read -r device major minor; do
    mknod -m 666 "/dev/$device" c "$major" "$minor"
done <<<'null 1 3
zero 1 5
full 1 7
random 1 8
urandom 1 9
tty 5 0
fuse 10 229
net/tun 10 200'
mkdir /dev/pts /dev/shm
mount -t devpts -o newinstance,ptmxmode=666 devpts /dev/pts
ln -s pts/ptmx /dev/ptmx
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr

rm -f /etc/hosts /etc/resolv.conf
cp "$home/hosts" /etc/hosts
echo 'hosts: files' >/etc/nsswitch.conf

# Namespaces share the kernel, and with it the boot id.
cat /proc/sys/kernel/random/uuid >/run/boot_id
mount --bind /run/boot_id /proc/sys/kernel/random/boot_id
