# shellcheck shell=bash
# Downloads and unpacks Debian's packages of any architecture, without installing them. `env` is a folder to work in.
: "${env:?}"

# For the architecture that comes first, runs apt-get or apt-cache with lists and downloads of its own.
private_apt() {
    local apt=$env/apt-$1 options=(-o "APT::Architecture=$1" -o "APT::Architectures=$1" -o "APT::Sandbox::User=$(id -un)")
    mkdir -p "$apt"/{lists,cache/archives}/partial && touch "$apt/status"
    options+=(-o "Dir::State::Lists=$apt/lists" -o "Dir::State::status=$apt/status" -o "Dir::Cache=$apt/cache")
    (cd "$apt/cache/archives" && "$2" -qq -o Debug::NoLocking=1 "${options[@]}" "${@:3}")
}

# Unpacks what private_apt has downloaded for an architecture into a folder.
unpack_packages() {
    local file
    for file in "$env/apt-$1"/cache/archives/*.deb; do
        dpkg-deb --fsys-tarfile "$file" | tar --extract --keep-directory-symlink --no-same-owner --directory "$2" || return
    done
    rm -rf "$env/apt-$1"
}
