# shellcheck shell=bash
# How the scripts in this repository get their tools. Nothing is installed into the tree.

export PROVIDERFS_TEST_TOOLS=${PROVIDERFS_TEST_TOOLS:-${XDG_CACHE_HOME:-$HOME/.cache}/providerfs-tests}
PATH=$PATH:/usr/sbin:/sbin

# Takes PROGRAM=PACKAGE pairs, and installs the packages of the programs that are missing.
install_debian_packages() {
    local pair missing=()
    for pair in "$@"; do
        command -v "${pair%=*}" >/dev/null || missing+=("${pair#*=}")
    done
    if ((${#missing[@]} == 0)); then
        return
    elif ((EUID != 0)) || ! command -v apt-get >/dev/null; then
        echo "cannot install these packages without root and apt-get: ${missing[*]}" >&2
        return
    fi
    echo "installing ${missing[*]}" >&2
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq -y --no-install-recommends "${missing[@]}" >/dev/null
}

# Unpacks Debian packages into $PROVIDERFS_TEST_TOOLS/debian. Installing them would start services.
unpack_debian_packages() (
    mkdir -p "$PROVIDERFS_TEST_TOOLS/debian" && cd "$PROVIDERFS_TEST_TOOLS/debian" || exit
    for package in "$@"; do
        if [[ ! -e $package.unpacked ]]; then
            apt-get download -qq "$package" 2>/dev/null || { apt-get update -qq && apt-get download -qq "$package"; }
            dpkg -x "$package"_*.deb . && rm "$package"_*.deb && touch "$package.unpacked"
        fi
    done
)

# Squid, an OCI registry, an SSH server and Git LFS, with the libraries that a Debian 12 may lack. Without them their tests are left out.
unpack_test_servers() {
    if command -v apt-get >/dev/null; then
        unpack_debian_packages docker-registry git-lfs openssh-server squid squid-langpack lib{wrap0,nsl2,ecap3,ltdl7,netfilter-conntrack3,nfnetlink0,mnl0} ||
            echo "cannot unpack squid, docker-registry, openssh-server and git-lfs" >&2
    fi
}

# Builds the release that ships, and names it in PROVIDERFS_STATIC.
build_static() {
    local target
    target=$(rustc --print host-tuple)
    RUSTFLAGS='-C target-feature=+crt-static' cargo build --locked --release --target "$target" --target-dir "$PROVIDERFS_TEST_TOOLS/static"
    export PROVIDERFS_STATIC=$PROVIDERFS_TEST_TOOLS/static/$target/release/providerfs
}

# Builds a commit of this repository in the same way, as $PROVIDERFS_TEST_TOOLS/releases/COMMIT/providerfs.
build_release() (
    local binary=$PROVIDERFS_TEST_TOOLS/releases/$1/providerfs source
    [[ ! -e $binary ]] || exit 0
    source=$(mktemp -d)
    trap 'rm -rf "$source"' EXIT
    git archive "$1" | tar -xm -C "$source"
    cd "$source" && build_static && install -D "$PROVIDERFS_STATIC" "$binary"
)

# Makes a debug build of a commit, as $PROVIDERFS_TEST_TOOLS/releases/COMMIT/debug. It is built under target, so that it shares the
# crates that are compiled there. Further arguments go to cargo.
build_debug_release() (
    local binary=$PROVIDERFS_TEST_TOOLS/releases/$1/debug target
    [[ ! -e $binary ]] || exit 0
    if ! git cat-file -e "$1" 2>/dev/null; then
        echo "cannot build $1 without this repository's history" >&2
        exit 0
    fi
    target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
    trap 'rm -rf "$target/earlier"' EXIT
    mkdir -p "$target/earlier" && git archive "$1" | tar -xm -C "$target/earlier"
    cd "$target/earlier" && cargo build --locked --target-dir "$target" "${@:2}" && install -D "$target/debug/providerfs" "$binary"
)

# Installs NAME=VERSION from conda-forge into $PROVIDERFS_TEST_TOOLS/NAME-VERSION: by itself, unless
# there is a second argument.
install_conda_package() {
    local prefix=$PROVIDERFS_TEST_TOOLS/${1/=/-} alone=(--no-deps)
    (($# == 1)) || alone=()
    # An interrupted install has no record here.
    if compgen -G "$prefix/conda-meta/${1%=*}-*.json" >/dev/null; then
        return
    elif ! command -v micromamba >/dev/null; then
        echo "cannot install $1 without micromamba on PATH" >&2
        return
    fi
    echo "installing $1 in $prefix" >&2
    rm -rf "$prefix"
    micromamba create --quiet --yes "${alone[@]}" --prefix "$prefix" --override-channels --channel conda-forge "$1" </dev/null
}

# Installs a Rust that can build for other targets, and names its directory in cross_rust. conda-forge has no
# standard library of 1.95 for macOS, and none of 1.95 or later for arm64 Linux, which is built from the source.
install_cross_rust() {
    local version=1.96.0
    cross_rust=$PROVIDERFS_TEST_TOOLS/rust-$version
    if ! compgen -G "$cross_rust/conda-meta/rust-src-*.json" >/dev/null; then
        echo "installing Rust $version in $cross_rust" >&2
        rm -rf "$cross_rust"
        micromamba create --quiet --yes --no-deps --prefix "$cross_rust" --override-channels --channel conda-forge \
            rust{,-src,-std-"$(rustc --print host-tuple)",-std-aarch64-apple-darwin}="$version" </dev/null
    fi
}

install_pinned_tools() {
    local package
    while read -r package; do
        install_conda_package "$package"
    done <tests/tools.txt
}
