# Sourced after setup.sh, by scripts that need programs from another release of Debian. Each release
# is unpacked into a folder under target/, and the machine's own packages stay as they are.

roots="${CARGO_TARGET_DIR:-$PWD/target}/debian"

# debian RELEASE PACKAGE…: makes that release's folder, unless it has these packages already.
debian() {
    local root="$roots/$1" packages="${*:2}"
    apt_install mmdebstrap bubblewrap uidmap
    [ "$(cat "$root/packages" 2>/dev/null)" != "$packages" ] || return 0
    echo "Unpacking Debian $1 with $packages" >&2
    rm -rf "$root"
    mkdir -p "$root$PWD" "$root$(dirname "$roots")"
    mmdebstrap --quiet --variant=essential --include="$packages" "$1" - | tar -x --exclude='./dev/*' -C "$root"
    echo "$packages" >"$root/packages"
}

# inside RELEASE COMMAND…: runs a command there. It sees the repository, and a /tmp of its own.
inside() {
    local built
    built=$(dirname "$roots")
    bwrap --ro-bind "$roots/$1" / --dev /dev --proc /proc --ro-bind /sys /sys --tmpfs /tmp --bind "$PWD" "$PWD" \
        --bind "$built" "$built" --unshare-pid --unshare-net --die-with-parent --setenv HOME /tmp \
        --setenv XDG_RUNTIME_DIR /tmp --setenv PATH /usr/bin --unsetenv TMPDIR "${@:2}"
}

# executable CARGO_ARGUMENT…: builds one program or test, and prints its path.
executable() {
    cargo "$@" --locked --message-format json-render-diagnostics | sed -n 's/.*"executable":"\([^"]*\)".*/\1/p' | tail -n 1
}
