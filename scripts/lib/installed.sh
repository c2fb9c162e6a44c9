# shellcheck shell=bash
# Sourced by the scripts that try the package as a user has it, in a folder outside the checkout.

# shellcheck source=scripts/lib/setup.sh
. "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/setup.sh"

# Moves to a new folder, $work, which goes when the script ends.
enter_work_folder() {
  work=$(mktemp -d)
  trap 'rm -rf -- "$work"' EXIT
  cp -- "$root/tests/python/installed_step.py" "$work"
  cd "$work" || exit
  unset PYTHONPATH LD_LIBRARY_PATH
}

# install_fresh PYTHON FOLDER REQUIREMENT... makes a virtual environment that holds those.
install_fresh() {
  "$1" -m venv "$2"
  with_build_settings "$2/bin/pip" install --quiet "${@:3}"
}

# lend_tools FOLDER lets a virtual environment import torch and all else that $venv has. A path file
# adds them after its own packages, and does not read the path file that leads to build/.
lend_tools() {
  local where='import sysconfig; print(sysconfig.get_path("purelib"))'
  "$venv/bin/python" -c "$where" >"$("$1/bin/python" -c "$where")/tools.pth"
}

# run_step FOLDER [ARGUMENT_OF_THE_STEP...] runs two ranks, after the words in $launcher.
launcher=()
run_step() {
  "${launcher[@]}" "$work/$1/bin/gradcoord" run -n 2 --log-level warn -- \
    "$work/$1/bin/python" "$work/installed_step.py" "${@:2}"
}
