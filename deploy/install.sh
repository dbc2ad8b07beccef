#!/usr/bin/env bash
# Installs, upgrades or removes rolloutd as a systemd service. See docs/operations.md.
set -euo pipefail
umask 022

usage() {
    cat <<'END'
Usage: deploy/install.sh [OPTION]...

Install this clone as a service and start it. Run it again to upgrade.

  --extras LIST  Drivers to add, such as s3 or s3,gcs. An upgrade keeps the last list; '' empties it.
  --python PATH  The Python to build on, 3.11 or later. An upgrade keeps the last one that was given.
  --user         Install for this user alone, with no need for root.
  --root DIR     Install under DIR as if it were /, and start nothing.
  --no-start     Install and enable the service, but neither start nor restart it.
  --no-check     Go on even if the configuration does not pass check-config.
  --uninstall    Stop and remove the service. Data, spool, configuration and accounts stay.
  --help         Show this.
END
}

say() { printf '%s\n' "$*"; }
warn() { printf 'install.sh: %s\n' "$*" >&2; }
die() { warn "$@"; exit 1; }
misuse() { warn "$*; see --help"; exit 2; }

parse_options() {
    scope=system root='' start=yes check=yes action=install_service
    unset extras python
    while (($#)); do
        case $1 in
            --extras=* | --python=* | --root=*) set -- "${1%%=*}" "${1#*=}" "${@:2}"; continue ;;
            --extras) (($# > 1)) || misuse "--extras needs a list"; extras=${2// /}; shift ;;
            --python) [[ -n ${2-} ]] || misuse "--python needs a path"; python=$2; shift ;;
            # An empty variable in the caller's script must not mean the real root.
            --root) [[ -n ${2-} && $2 != -* ]] || misuse "--root needs a folder"; root=$(realpath -m -- "$2"); shift ;;
            --user) scope=user ;;
            --no-start) start=no ;;
            --no-check) check=no ;;
            --uninstall) action=uninstall_service ;;
            -h | --help) usage; exit ;;
            *) misuse "unknown option $1" ;;
        esac
        shift
    done
}

choose_places() {
    clone=$(dirname "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")")
    if [[ $scope == system ]]; then
        prefix=$root/opt/rolloutd
        launcher=$root/usr/local/bin/rolloutd
        lib=$root/usr/local/lib
        units=$lib/systemd/system
        settings=$root/etc/rolloutd
        systemctl=(systemctl ${root:+"--root=$root"})
        journal='journalctl -u rolloutd'
    else
        prefix=$root$HOME/.local/lib/rolloutd
        launcher=$root$HOME/.local/bin/rolloutd
        units=$root${XDG_CONFIG_HOME:-$HOME/.config}/systemd/user
        settings=$root${XDG_CONFIG_HOME:-$HOME/.config}/rolloutd
        systemctl=(systemctl --user)
        journal='journalctl --user -u rolloutd'
    fi
    config=$settings/rolloutd.yaml
}

check_machine() {
    [[ $scope == user ]] || ((EUID == 0)) || die "a system service needs root; run this with sudo, or give --user"
    command -v systemctl >/dev/null || die "this machine has no systemd; use a container, or run \`rolloutd serve\`"
    if [[ -z $root ]] && ! "${systemctl[@]}" show-environment >/dev/null; then
        die "no $scope instance of systemd answers; log in to a machine that runs one, or stage the files with --root"
    fi
}

lock() {
    mkdir -p "$prefix/releases"
    exec 9<"$prefix"
    flock --nonblock 9 || die "another install.sh is at work in $prefix; wait for it"
}

find_previous() {
    previous=''
    if [[ -d $prefix/current ]]; then previous=$prefix/$(readlink "$prefix/current"); fi
}

# What the installed release was given for an option.
remembered() { if [[ -n $previous ]]; then cat "$previous/options/$1"; fi; }

is_suitable() { "$1" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; }

choose_python() {
    local candidate candidates=(/usr/bin/python3 /usr/bin/python3.{14,13,12,11} python3 python3.{14,13,12,11})
    python=${python-$(remembered python)}
    if [[ -n $python ]]; then candidates=("$python"); fi
    for candidate in "${candidates[@]}"; do
        if is_suitable "$candidate"; then
            interpreter=$(realpath --no-symlinks "$(command -v "$candidate")")
            return
        fi
    done
    die "${python:-python3} is not Python 3.11 or later with venv; install one (python3-venv on Debian), or give --python"
}

check_python_is_visible() {
    local base
    base=$("$interpreter" -c 'import os, sys; print(os.path.realpath(sys.base_prefix))')
    if [[ $scope == system && $base/ =~ ^/(home|root|run/user|tmp|var/tmp)/ ]]; then
        die "the service's sandbox hides the Python in $base; give --python with one under /usr or /opt"
    fi
}

# pip only warns of an extra that does not exist.
choose_extras() {
    extras=${extras-$(remembered extras)}
    "$interpreter" - "$clone/pyproject.toml" "$extras" <<'END' || exit 2
import sys, tomllib
with open(sys.argv[1], "rb") as file:
    known = tomllib.load(file)["project"]["optional-dependencies"]
for extra in sys.argv[2].split(",") if sys.argv[2] else []:
    if extra not in known:
        sys.exit(f"install.sh: there is no extra {extra!r}; choose from {', '.join(known)}")
END
}

# Each release has a folder of its own, so that a running daemon never sees its modules change.
build_release() {
    release=$(mktemp -d "$prefix/releases/$(date -u +%Y%m%dT%H%M%SZ)-XXXX")
    trap 'rm -rf "$release"' EXIT
    chmod 755 "$release"
    say "Building $release"
    "$interpreter" -I -m venv "$release/venv"
    (cd "$clone" && "$release/venv/bin/python" -I -m pip install --quiet --disable-pip-version-check ".${extras:+[$extras]}") ||
        die "pip could not install the clone, and the service is as it was"
    write_launcher
    copy_service_files
    mkdir "$release/options"
    say "$extras" >"$release/options/extras"
    say "${python:+$interpreter}" >"$release/options/python"
    version=$("$release/rolloutd" --version)
}

# Unlike pip's script it holds no absolute path, so it works both under --root and once that tree is in place.
write_launcher() {
    cat >"$release/rolloutd" <<'END'
#!/bin/sh
bin=$(dirname "$(readlink -f "$0")")/venv/bin
exec "$bin/python" -I "$bin/rolloutd" "$@"
END
    chmod 755 "$release/rolloutd"
}

copy_service_files() {
    cp -R --no-preserve=mode "$clone/docs" "$release/docs"
    if [[ $scope == system ]]; then
        install -D -m 644 -t "$release/systemd" "$clone"/systemd/rolloutd.*
        install -m 644 "$clone/config/rolloutd.yaml" "$release/rolloutd.yaml"
    else
        install -D -m 644 -t "$release/systemd" "$clone"/systemd/user/rolloutd.*
        install -m 644 "$clone/deploy/config/user.yaml" "$release/rolloutd.yaml"
    fi
}

is_edited() { [[ -e $config ]] && ! cmp -s "$config" "${previous:-$release}/rolloutd.yaml"; }

# The running daemon's mounts show a path in its private /tmp, whose files the restart would delete.
in_sandbox() {
    local pid=0
    if [[ $scope == system && -z $root ]]; then pid=$(systemctl show --value --property MainPID rolloutd.service); fi
    if ((pid)); then nsenter --target "$pid" --mount --wd "$@"; else "$@"; fi
}

# The environment file is systemd's and not a script, so it is read and never run.
check_configuration() {
    local line variables=() assignment='^[[:space:]]*([A-Za-z_][A-Za-z0-9_]*)[[:space:]]*=[[:space:]]*(.*[^[:space:]])?'
    if [[ -f $settings/environment ]]; then
        while IFS= read -r line || [[ -n $line ]]; do
            if [[ $line =~ $assignment ]]; then variables+=("${BASH_REMATCH[1]}=$(unquoted "${BASH_REMATCH[2]}")"); fi
        done <"$settings/environment"
    fi
    # Exported and not passed to `env`, whose arguments every user could read.
    (
        for line in "${variables[@]}"; do export "${line?}"; done
        in_sandbox "$release/rolloutd" check-config --quiet "$config"
    ) || die "the new release refuses $config, and the service is as it was; correct the file, or give --no-check"
}

unquoted() { if [[ $1 == \"*\" || $1 == \'*\' ]]; then say "${1:1:-1}"; else say "$1"; fi; }

make_accounts_and_folders() {
    if [[ $scope == user ]]; then
        install -d -m 700 "$settings"
        return
    fi
    install -D -m 644 "$release/systemd/rolloutd.sysusers" "$lib/sysusers.d/rolloutd.conf"
    install -D -m 644 "$release/systemd/rolloutd.tmpfiles" "$lib/tmpfiles.d/rolloutd.conf"
    mkdir -p "$root/etc"
    systemd-sysusers ${root:+"--root=$root"} rolloutd.conf
    systemd-tmpfiles ${root:+"--root=$root"} --create rolloutd.conf
}

install_configuration() {
    if ! is_edited; then
        install -m 640 "$release/rolloutd.yaml" "$config"
    elif cmp -s "$release/rolloutd.yaml" "$previous/rolloutd.yaml"; then
        say "Kept your $config"
    else
        install -m 640 "$release/rolloutd.yaml" "$config.new"
        say "Kept your $config; this release's own is $config.new"
    fi
    [[ -e $settings/environment ]] || install -m 600 "$clone/deploy/config/environment" "$settings/environment"
}

switch_to() {
    install -D -m 644 -t "$units" "$1"/systemd/rolloutd.{service,socket}
    ln -sfn "releases/${1##*/}" "$prefix/next"
    mv -T "$prefix/next" "$prefix/current"
    mkdir -p "${launcher%/*}"
    ln -sfn "${prefix#"$root"}/current/rolloutd" "$launcher"
    [[ -n $root ]] || "${systemctl[@]}" daemon-reload
}

# systemctl cannot reach one user's units under another root.
is_staged_for_user() { [[ -n $root && $scope == user ]]; }

# The socket is not restarted, so writers wait in its queue.
restart() {
    local unit
    for unit in rolloutd.socket rolloutd.service; do
        if "${systemctl[@]}" is-failed --quiet "$unit"; then "${systemctl[@]}" reset-failed "$unit"; fi
    done
    "${systemctl[@]}" restart rolloutd.service
}

restart_or_go_back() {
    restart && return
    [[ -n $previous ]] || die "the service did not start; see \`$journal\`"
    if cmp -s "$config" "$release/rolloutd.yaml"; then install -m 640 "$previous/rolloutd.yaml" "$config"; fi
    switch_to "$previous"
    restart || die "neither the new release nor the one before it starts; see \`$journal\`"
    die "the new release did not start, so the one before it runs again; see \`$journal\`"
}

# The one before stays, for commands that were started from it.
remove_old_releases() {
    local old
    for old in "$prefix"/releases/*; do
        [[ $old == "$release" || $old == "$previous" ]] || rm -rf "$old"
    done
}

check_launcher_is_ours() {
    [[ ! -e $launcher || $(readlink "$launcher") == "${prefix#"$root"}/current/rolloutd" ]] ||
        die "$launcher belongs to another install of rolloutd; remove that one first"
}

install_service() {
    check_launcher_is_ours
    find_previous
    choose_python
    check_python_is_visible
    choose_extras
    lock
    # Again, since another run may have ended before the lock was ours.
    find_previous
    build_release
    if [[ $check == yes ]] && is_edited; then check_configuration; fi
    make_accounts_and_folders
    install_configuration
    trap - EXIT
    switch_to "$release"
    is_staged_for_user || "${systemctl[@]}" --quiet enable rolloutd.service
    if [[ -z $root && $start == yes ]]; then
        restart_or_go_back
        say "Running: $version"
    else
        say "Installed, and not started: $version"
    fi
    # After --no-start, the daemon may be running from any older release.
    if [[ $start == yes ]]; then remove_old_releases; fi
    say "Configuration: $config"
    if [[ $scope == system ]]; then
        say "To let someone record and read, from their next login: sudo usermod -aG rolloutd NAME"
    else
        say "To keep it running while you are logged out: loginctl enable-linger"
    fi
}

uninstall_service() {
    if [[ ! -d $prefix/releases ]]; then
        say "rolloutd is not installed in $prefix"
        return
    fi
    lock
    if [[ -e $units/rolloutd.service ]]; then
        # Stopping publishes the open files.
        [[ -n $root ]] || "${systemctl[@]}" stop rolloutd.socket rolloutd.service
        is_staged_for_user || "${systemctl[@]}" --quiet disable rolloutd.service
    fi
    rm -f "$units"/rolloutd.{service,socket}
    if [[ $scope == system ]]; then rm -f "$lib"/{sysusers,tmpfiles}.d/rolloutd.conf; fi
    if [[ $(readlink "$launcher") == "${prefix#"$root"}/current/rolloutd" ]]; then rm "$launcher"; fi
    rm -rf "$prefix"/{current,next,releases}
    rmdir --ignore-fail-on-non-empty "$prefix"
    [[ -n $root ]] || "${systemctl[@]}" daemon-reload
    say "Removed rolloutd. Its data, its spool and $settings are as they were."
}

parse_options "$@"
choose_places
check_machine
"$action"
