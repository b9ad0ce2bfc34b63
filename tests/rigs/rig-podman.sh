#!/usr/bin/env bash
# A real container engine (rootless Podman) and Docker's clients, for tests.
#
#   rig-podman.sh install DIR     Debian's packages; Docker's client and Compose in DIR, for DOCKER_CONFIG=DIR/config
#   rig-podman.sh start DIR       an engine with no images: DIR/bin/podman, and Docker's API on DIR/docker.sock
#   rig-podman.sh stop DIR        remove that engine's containers and end its processes
#
# It is for Debian 12, and start and stop need root. Keep an engine's DIR short: it holds sockets.
# Podman itself runs as the user nobody, who must be able to read DIR's parents and whatever is mounted.
# So no control group is made or changed: containers stay in the caller's, under the caller's limits.
# /proc/PID/cgroup does not name them here, and --memory, pause, stats and --publish do not work.
# Containers use the host's network, or with --network=none one of their own.
set -euo pipefail

if [ $# -ne 2 ] || [[ ! $1 =~ ^(install|start|stop)$ ]] || [[ -z $2 || $2 == -* ]]; then
    echo "usage: $0 install|start|stop DIR" >&2
    exit 2
fi
mkdir -p "$2"
dir=$(cd "$2" && pwd)
podman=$dir/bin/podman

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }
serving() { [ -s "$dir/api.pid" ] && grep -qsaF "$dir/docker.sock" "/proc/$(cat "$dir/api.pid")/cmdline"; }

install_programs() {
    local packages=(podman runc catatonit busybox-static systemd python3 curl) # systemd is for systemd-analyze
    if [ "$(dpkg-query -W -f '${db:Status-Status}\n' "${packages[@]}" 2>/dev/null | grep -cx installed)" != ${#packages[@]} ]; then
        as_root apt-get update -qq
        as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
            -o DPkg::Lock::Timeout=300 "${packages[@]}" >/dev/null
    fi
    [ -x "$dir/env/bin/docker-compose" ] || micromamba create --yes --quiet --prefix "$dir/env" \
        --override-channels --channel conda-forge docker-cli=29.5.2 docker-compose=5.5.1
    mkdir -p "$dir/config/cli-plugins"
    ln -sf ../../env/bin/docker-compose "$dir/config/cli-plugins/docker-compose"
    DOCKER_CONFIG=$dir/config "$dir/env/bin/docker" compose version
}

configure() {
    mkdir -p "$dir"/{bin,run,tmp}
    # File locks, since the default ones are in /dev/shm and shared by all of a user's engines.
    cat >"$dir/containers.conf" <<END
[containers]
netns = "host"
log_driver = "k8s-file"
default_ulimits = []
[engine]
runtime = "runc"
cgroup_manager = "cgroupfs"
events_logger = "file"
lock_type = "file"
END
    # A missing image fails at once, and is not looked for on the network.
    cat >"$dir/registries.conf" <<END
[[registry]]
location = "127.0.0.1"
insecure = true
[[registry]]
location = "docker.io"
blocked = true
[[registry]]
location = "localhost"
blocked = true
END
    cat >"$podman" <<END
#!/bin/sh
export CONTAINERS_CONF="$dir/containers.conf" CONTAINERS_REGISTRIES_CONF="$dir/registries.conf"
export HOME="$dir" XDG_RUNTIME_DIR="$dir/run" TMPDIR="$dir/tmp" PATH=/usr/sbin:/usr/bin:/sbin:/bin
unset XDG_CONFIG_HOME XDG_DATA_HOME XDG_CACHE_HOME
cd /
exec setpriv --reuid nobody --regid nogroup --clear-groups /usr/bin/podman --log-level error --storage-driver vfs "\$@"
END
    chmod 755 "$dir" "$podman"
    chown nobody:nogroup "$dir" "$dir/run" "$dir/tmp"
}

start() {
    if ! serving; then
        configure
        setsid "$podman" system service --time 0 "unix://$dir/docker.sock" </dev/null >"$dir/api.log" 2>&1 &
        echo $! >"$dir/api.pid"
    fi
    for _ in $(seq 1200); do
        if curl -sf --unix-socket "$dir/docker.sock" http://localhost/_ping >/dev/null; then
            echo "export DOCKER_HOST=unix://$dir/docker.sock"
            return
        fi
        sleep 0.05
    done
    echo "error: no answer on the socket: $(cat "$dir/api.log")" >&2
    exit 1
}

stop() {
    [ -x "$podman" ] || return 0
    "$podman" rm --all --force --time 0 >/dev/null
    if serving; then kill -KILL -- "-$(cat "$dir/api.pid")"; fi # it is two processes
    "$podman" system migrate # ends the process that holds its user namespace
    rm -f "$dir/api.pid" "$dir/docker.sock"
}

case $1 in
install) install_programs ;;
start) start ;;
stop) stop ;;
esac
