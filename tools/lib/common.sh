# shellcheck shell=bash
# Paths and helpers shared by the scripts in tools/.

GIVEWAY_ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
GIVEWAY_CACHE=${GIVEWAY_CACHE:-${XDG_CACHE_HOME:-$HOME/.cache}/giveway}
CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$GIVEWAY_CACHE/target}
PATH=$CARGO_TARGET_DIR/release:$GIVEWAY_CACHE/bin:$PATH:/usr/sbin:/sbin
export GIVEWAY_ROOT GIVEWAY_CACHE CARGO_TARGET_DIR PATH

say() { printf '==> %s\n' "$*" >&2; }

die() {
    printf 'error: %s\n' "$*" >&2
    exit 1
}

as_root() {
    if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

apt_install() {
    as_root env DEBIAN_FRONTEND=noninteractive apt-get -qq -y --no-install-recommends "$@" >/dev/null
}

# Prints bookworm or trixie on those Debian releases, and nothing elsewhere.
debian_release() {
    # shellcheck source=/dev/null
    . /etc/os-release
    case "${ID:-}/${VERSION_CODENAME:-}" in
    debian/bookworm | debian/trixie) echo "$VERSION_CODENAME" ;;
    esac
}

install_java() {
    if command -v javac >/dev/null && command -v mvn >/dev/null; then return; fi
    [ -n "$(debian_release)" ] || die "install Maven and a JDK from 17 to 21 first"
    say "Installing Java and Maven"
    as_root apt-get -qq update || true
    apt_install install default-jdk-headless maven
}

# Prints the Debian mirror that this machine's apt already uses.
debian_mirror() {
    # shellcheck disable=SC2016 # apt expands these fields
    apt-get indextargets --format '$(REPO_URI)' "Codename: $(debian_release)" 'Origin: Debian' |
        sort -u | head -n 1
}

# suite_apt SUITE COMMAND ARGS...: runs apt-get or apt-cache against one Debian
# suite, with private state, so that the machine's own sources stay as they are.
# ARCHITECTURE may name another than the machine's.
suite_apt() {
    local suite=$1 command=$2 architecture=${ARCHITECTURE:-$(dpkg --print-architecture)}
    local state=$GIVEWAY_CACHE/apt/$1-$architecture
    shift 2
    if [ ! -s "$state/suite.list" ]; then
        mkdir -p "$state/lists/partial"
        printf '%s\n' {deb,deb-src}" $(debian_mirror) $suite main" >"$state/suite.list"
    fi
    "$command" -o Dir::Etc::sourcelist="$state/suite.list" -o Dir::Etc::sourceparts=- \
        -o Dir::State::lists="$state/lists" -o Dir::State::status=/dev/null \
        -o APT::Architecture="$architecture" -o APT::Architectures="$architecture" \
        -o Dir::Cache::pkgcache= -o Dir::Cache::srcpkgcache= -o APT::Sandbox::User="$(id -un)" "$@"
}

# unpack_from SUITE DIR PACKAGE...: downloads packages and unpacks them into DIR.
unpack_from() {
    local suite=$1 dir=$2 deb
    shift 2
    mkdir -p "$dir/debs"
    (cd "$dir/debs" && suite_apt "$suite" apt-get -qq download "$@")
    for deb in "$dir"/debs/*.deb; do dpkg-deb -x "$deb" "$dir"; done
    rm -r "$dir/debs"
}

# Builds giveway and the lab, then runs `giveway-lab ARGS...`.
run_lab() {
    "$GIVEWAY_ROOT/tools/lib/install-packages"
    local targets=(--bins)
    # With a test among the targets, cargo picks the features that `cargo test` does, and builds once.
    [ "$1" != test ] || targets+=(--test guest)
    cargo build --release --locked --workspace "${targets[@]}" --manifest-path "$GIVEWAY_ROOT/Cargo.toml" >&2
    exec "$CARGO_TARGET_DIR/release/giveway-lab" "$@"
}
