#!/usr/bin/env bash
# Usage: exports_test.sh HEADERS STATIC SHARED
# The shared library must export those of the static one's functions that the public headers declare, and no others.
set -euo pipefail
export LC_ALL=C
headers=$1 static=$2 shared=$3

symbols() { nm --demangle --defined-only "$@" | sed -n 's/^[0-9a-f]* \([A-Z]\) /\1 /p' | sed 's/\[abi:cxx11\]//g' | sort -u; }
code=$(sed 's|//.*||' "$headers"/*)
called=$(grep -oE '~?[A-Za-z_0-9]+\(' <<<"$code" | tr -d '(' | sort -u | paste -sd'|')
scopes=$(grep -E '^(class|struct) |^namespace tilefold::' <<<"$code" | grep -oE '[A-Za-z_0-9]+' | sort -u | paste -sd'|')
# A private function may share a public one's name, but then has a private type among its parameters.
known=$(grep -oE '[A-Za-z_0-9]+' <<<"$code" | sort -u | paste -sd'|')
public=$(symbols "$static" | grep -E "^T (($called)\$|tilefold::(($scopes)::)*($called|operator=)\()" |
  grep -vP "tilefold::(?!($known)\b)")

# The headers' inline functions may be there too.
diff <(echo "$public") <(symbols --dynamic "$shared" |
  grep -vE "^V typeinfo.* tilefold::Error\$|^W tilefold::(($scopes)::)+~?(($known)|operator.+)\(")
