# Sourced after setup.sh, by scripts that run the library on other drivers. Those from another release
# of Debian are unpacked into a folder under target/, and the machine's own packages stay as they are.

roots="${CARGO_TARGET_DIR:-$PWD/target}/debian"

# debian RELEASE PACKAGE…: makes that release's folder, unless it has these packages already.
# RELEASE-backports is that release with the newest versions that were built for it.
debian() {
    local root="$roots/$1" packages="${*:2}"
    apt_install mmdebstrap bubblewrap uidmap
    [ "$(cat "$root/packages" 2>/dev/null)" != "$packages" ] || return 0
    echo "Unpacking Debian $1 with $packages" >&2
    rm -rf "$root"
    mkdir -p "$root$PWD" "$root$(dirname "$roots")"
    local release=${1%-backports} backports=()
    [ "$release" = "$1" ] || backports=(--aptopt="APT::Default-Release \"$1\""
        --setup-hook='sed -n "1s/ '"$release / $1"' /p" "$1/etc/apt/sources.list" >"$1/etc/apt/sources.list.d/backports.list"')
    mmdebstrap --quiet --variant=essential --include="$packages" "${backports[@]}" "$release" - | tar -x --exclude='./dev/*' -C "$root"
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

# The newest Mesa, with the shims that stand in for GPUs.
newest_mesa() { debian trixie-backports mesa-vulkan-drivers mesa-drm-shim libvulkan1; }

# layer SOURCE FOLDER: builds one of the Vulkan layers in tests/suite/drivers, for all later commands.
layer() {
    mkdir -p "$2"
    cc -shared -fPIC -Wall -Werror -o "$2/layer.so" "tests/suite/drivers/$1"
    cp tests/suite/drivers/layer.json "$2"
    export VK_LAYER_PATH="$2" VK_INSTANCE_LAYERS=VK_LAYER_TORCH_scope
}
