#!/bin/bash
# Install zeropoint for Debian's arm64 Python in FOLDER, and write FOLDER/python, which runs that
# Python under qemu. Nothing outside FOLDER changes. Usage: arm-python.sh FOLDER
set -euo pipefail
project=$(realpath "$(dirname "$0")/../..")
mkdir -p "$1"
cd "$1"

if [ ! -d root ]; then
    mkdir -p apt/lists/partial apt/archives/partial
    touch apt/status
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Debug::NoLocking=1
        -o "Dir::State=$PWD/apt" -o "Dir::State::status=$PWD/apt/status" -o "Dir::Cache=$PWD/apt")
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6
    for package in apt/archives/*.deb; do dpkg-deb --extract "$package" unpacked; done
    mv unpacked root
    # Where Debian has merged /lib into /usr, no package here makes the link.
    [ -e root/lib ] || ln -s usr/lib root/lib
fi

cat > python <<SCRIPT
#!/bin/sh
PYTHONPATH="$PWD/site" exec qemu-aarch64 -L "$PWD/root" "$PWD/root/usr/bin/python3" -P -s "\$@"
SCRIPT
chmod +x python

version=$(./python -c 'import sys; print("%d.%d" % sys.version_info[:2])')
rm -rf site wheel
"${PYTHON:-python3}" -m pip wheel --quiet --no-deps --wheel-dir wheel "$project"
"${PYTHON:-python3}" -m pip install --quiet --target site --python-version "$version" \
    --only-binary :all: --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
    wheel/*.whl
