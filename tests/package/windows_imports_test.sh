#!/usr/bin/env bash
# Usage: windows_imports_test.sh WHEEL
# Checks that the wheel's programs and libraries need only DLLs that Windows has, and Python's stable ABI.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
unzip -q "$1" -d "$work"
needed=$(find "$work" -regex '.*\.\(pyd\|exe\|dll\)' -exec x86_64-w64-mingw32-objdump -p {} + | sed -n 's/.*DLL Name: //p' | sort -fu)
echo "$1 needs" $needed
grep -qix python3.dll <<<"$needed"
if grep -vixE '(kernel32|advapi32|shell32|msvcrt|python3)\.dll' <<<"$needed"; then
  echo "A user may not have the DLLs above" >&2
  exit 1
fi
