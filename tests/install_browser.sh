#!/usr/bin/env bash
# Makes sure that the tests of the pages have Chromium. Usage: install_browser.sh PYTHON
set -euo pipefail
python=${1:?usage: install_browser.sh PYTHON}

for name in chromium chromium-browser google-chrome; do
    command -v $name >/dev/null && exit
done
# A bare container lacks the libraries that Playwright's build needs, and Debian's package brings them.
if [ "$(id -u)" = 0 ] && grep -qs '^ID=debian' /etc/os-release; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends chromium >/dev/null
else
    "$python" -m playwright install --no-shell chromium
fi
