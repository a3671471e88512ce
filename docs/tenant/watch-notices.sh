#!/bin/sh
# Runs a command once for each notice that the server is about to be shut down.
# Usage: watch-notices.sh COMMAND [ARGUMENT ...]
url=${METADATA_URL:-http://169.254.169.254}/openstack/latest/meta_data.json
last=${LAST_NOTICE:-/var/lib/last-notice}

while :; do
    notice=$(timeout 20 wget -q -O - "$url" |
        sed -n 's/.*"uniserver:notice": *"\([^"]*\)".*/\1/p')
    case $notice in
    what=shelve* | what=delete* | what=cold_migration*)
        # A restored server still has its old notice for a moment.
        if [ "$notice" != "$(cat "$last" 2>/dev/null)" ] && NOTICE=$notice "$@"; then
            echo "$notice" >"$last"
            sync
        fi
        ;;
    esac
    sleep 5
done
