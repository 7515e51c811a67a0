# Sourced by the other scripts. Installs what is missing, and moves to the repository's root.
# On Debian and Ubuntu that is a C toolchain, the Vulkan loader, Mesa's drivers if there is no
# other Vulkan driver, and Rust. Elsewhere it is only Rust.

set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
PATH="$PATH:${CARGO_HOME:-$HOME/.cargo}/bin"

has() { command -v "$1" >/dev/null; }

# Installs those of the Debian packages named that are not installed yet.
apt_install() {
    local missing=() sudo=() package
    for package in "$@"; do
        [ "$(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null)" = installed ] || missing+=("$package")
    done
    [ ${#missing[@]} -gt 0 ] || return 0
    [ "$(id -u)" = 0 ] || sudo=(sudo)
    echo "Installing ${missing[*]}" >&2
    "${sudo[@]}" apt-get update -qq
    "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

has_vulkan_driver() {
    [ -n "${VK_DRIVER_FILES:-}${VK_ICD_FILENAMES:-}" ] ||
        compgen -G '/usr/share/vulkan/icd.d/*.json' >/dev/null ||
        compgen -G '/etc/vulkan/icd.d/*.json' >/dev/null
}

if has apt-get; then
    packages=(gcc libc6-dev ca-certificates libvulkan1)
    has_vulkan_driver || packages+=(mesa-vulkan-drivers)
    has cargo || packages+=(curl)
    apt_install "${packages[@]}"
fi

if ! has cargo; then
    echo "Installing Rust with rustup" >&2
    curl --proto '=https' --tlsv1.2 -sSf https://sh.rustup.rs | sh -s -- -y --profile minimal --default-toolchain none
fi
# This installs the toolchain in rust-toolchain.toml where rustup does not do so by itself.
cargo --version >/dev/null 2>&1 || rustup toolchain install

# With no desktop session, Mesa prints a harmless error unless this is set.
export XDG_RUNTIME_DIR="${XDG_RUNTIME_DIR:-${TMPDIR:-/tmp}}"
