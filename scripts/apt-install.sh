#!/usr/bin/env bash
# Installs those of the named Debian or Ubuntu packages that are missing, through sudo unless run by root.
set -euo pipefail
if ! command -v apt-get >/dev/null; then
  echo "There is no apt-get here, so these or their equals must be installed already: $*" >&2
  exit 0
fi
missing=()
for package in "$@"; do
  [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || missing+=("$package")
done
((${#missing[@]} > 0)) || exit 0

sudo=()
if ((EUID != 0)); then
  command -v sudo >/dev/null || { echo "There is no sudo here. As root, run: apt-get install ${missing[*]}" >&2 && exit 1; }
  sudo=(sudo)
fi
echo "Installing ${missing[*]}"
"${sudo[@]}" apt-get update -qq || echo "Some package lists were not updated; going on with those that are here" >&2
"${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
