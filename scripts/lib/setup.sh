# shellcheck shell=bash
# Sourced by the scripts: the packages that the project needs, and how to install and build.

root=$(CDPATH='' cd -- "$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")/../.." && pwd)

# packages_from apt|conda USE... prints the packages that cmake/packages.txt has for those uses.
packages_from() {
  awk -F ' *[|] *' -v source="$1" -v uses=" ${*:2} " \
    '!/^#/ && index(uses, " " $2 " ") { printf "%s ", $(source == "apt" ? 3 : 4) }' \
    "$root/cmake/packages.txt"
}

read -ra build_packages <<<"cmake ninja-build ccache $(packages_from apt ALL TRAINER)"
read -ra test_packages <<<"$(packages_from apt TESTS BENCHMARKS)"
test_packages+=(python3-pytest python3-yaml iproute2 openssl libtcmalloc-minimal4)
read -ra python_packages <<<"$(packages_from apt PYTHON) python3-venv"
wheel_tools=(nanobind scikit-build-core auditwheel patchelf)
venv=$root/.cache/venv
requirements=$root/scripts/lib/python-requirements.txt

say() { printf '==> %s\n' "$*" >&2; }

fail() {
  printf '%s: %s\n' "$0" "$*" >&2
  exit 1
}

# Prints the comment at the top of the running script.
usage() { sed -n '2,/^[^#]/s/^# \?//p' -- "$0"; }

# Derivatives, and releases with no number, are given the benefit of the doubt.
is_supported_system() (
  command -v apt-get >/dev/null && command -v dpkg-query >/dev/null || return 1
  # shellcheck source=/dev/null
  [[ ! -r /etc/os-release ]] || . /etc/os-release
  case ${ID:-} in
    debian) dpkg --compare-versions "${VERSION_ID:-12}" ge 12 ;;
    ubuntu) dpkg --compare-versions "${VERSION_ID:-24.04}" ge 24.04 ;;
  esac
)

# Prints those of its arguments that are not installed, one a line.
missing_packages() {
  local package
  for package; do
    [[ $(dpkg-query -W -f '[${db:Status-Status}]' "$package" 2>/dev/null) == *'[installed]'* ]] ||
      echo "$package"
  done
}

install_missing() {
  [[ -z ${GRADCOORD_NO_INSTALL:-} ]] || return 0
  local by_hand="then run this again with GRADCOORD_NO_INSTALL=1"
  is_supported_system ||
    fail "packages can be installed only on Debian 12 or Ubuntu 24.04, and later." \
      "Install this system's equivalents of these, $by_hand: $*"

  local missing
  mapfile -t missing < <(missing_packages "$@")
  ((${#missing[@]} > 0)) || return 0

  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -q -o DPkg::Lock::Timeout=300)
  if ((EUID != 0)); then
    command -v sudo >/dev/null ||
      fail "packages are missing, and so is sudo. As root, run: apt-get install ${missing[*]}"
    apt=(sudo "${apt[@]}")
  fi
  say "Installing ${missing[*]}"
  # One unreachable source fails the update, though the packages may come from another.
  "${apt[@]}" update >&2 || say "apt-get update failed; trying the package lists at hand"
  "${apt[@]}" install -y --no-install-recommends "${missing[@]}" >&2 ||
    fail "could not install ${missing[*]}"
}

# Versions of Clang's two tools disagree, so they are fixed. clang-tidy 22 skips library headers,
# which halves its time, but not every distribution has it.
install_linters() {
  install_missing git clang-format-14 shellcheck
  (install_missing clang-tidy-22 libclang-rt-22-dev) || install_missing clang-tidy-14
}

# conda_environment FOLDER PACKAGE... installs those from conda-forge, unless FOLDER has just those.
conda_environment() {
  local folder=$1
  shift
  [[ ! -r $folder/packages.txt || $(<"$folder/packages.txt") != "$*" ]] || return 0
  command -v micromamba >/dev/null || fail "micromamba is not on PATH. It is needed to install $*"
  say "Installing $*"
  rm -rf -- "$folder"
  micromamba create --quiet --yes --prefix "$folder" --override-channels --channel conda-forge \
    "$@" >&2 || fail "could not install $*"
  echo "$*" >"$folder/packages.txt"
}

# One a core, where each has the gigabyte that a compiler needs for gRPC's headers.
parallel_jobs() {
  local cores gigabytes
  # nproc obeys OpenMP's variables, which are often set to 1 for training.
  cores=$(env -u OMP_NUM_THREADS -u OMP_THREAD_LIMIT nproc)
  gigabytes=$(awk '/^MemTotal:/ { print int($2 / 1048576) + 1 }' /proc/meminfo)
  echo "${CMAKE_BUILD_PARALLEL_LEVEL:-$((cores < gigabytes ? cores : gigabytes))}"
}

# configure PRESET [CMAKE_OPTION...]
configure() {
  local preset=$1
  shift
  say "Configuring ($preset)"
  cmake -S "$root" --preset "$preset" --log-level=WARNING \
    ${GRADCOORD_WERROR:+"-DGRADCOORD_WERROR=$GRADCOORD_WERROR"} "$@" >&2
}

# build PRESET [TARGET...]
build() {
  local preset=$1
  shift
  say "Building ($preset)"
  (cd "$root" && cmake --build --preset "$preset" -j "$(parallel_jobs)" ${1:+--target} "$@") >&2
}

# run_tests PRESET [CTEST_OPTION...]
run_tests() {
  local preset=$1
  shift
  local launcher=()
  # GCC's ThreadSanitizer cannot start under the wide address randomisation of recent kernels.
  [[ $preset != tsan ]] || ! setarch -R true 2>/dev/null || launcher=(setarch -R)
  say "Testing ($preset)"
  (cd "$root" && "${launcher[@]}" ctest --preset "$preset" -j "$(parallel_jobs)" "$@")
}

has_python_tools() { [[ -x $venv/bin/python ]] && cmp -s "$requirements" "$venv/requirements.txt"; }

pip_install() { "$venv/bin/python" -m pip install --quiet --no-compile "$@" >&2; }

# Makes $venv, with what building the package needs. There `import gradcoord` finds that of build/.
install_python_builder() {
  if ! has_python_tools; then
    /usr/bin/python3 -m venv "$venv"
    pip_install --constraint "$requirements" "${wheel_tools[@]}"
  fi
  echo "$root/build/python" \
    >"$("$venv/bin/python" -c 'import site; print(site.getsitepackages()[0])')/gradcoord.pth"
}

# Adds to $venv what the tests and the linters need.
install_python_tools() {
  ! has_python_tools || return 0
  say "Installing PyTorch and the Python tools into $venv (several GB)"
  pip_install --requirement "$requirements"
  cp "$requirements" "$venv/requirements.txt"
}

# Runs a command that builds the package through pip. Left alone, pip would call the compiler by
# another name than CMake does, and ccache would compile everything again.
with_build_settings() { CXX=${CXX:-c++} CMAKE_BUILD_PARALLEL_LEVEL=$(parallel_jobs) "$@"; }

# Installs what is missing, and configures build/ with the package, the tests and the benchmarks.
configure_everything() {
  install_missing "${build_packages[@]}" "${test_packages[@]}" "${python_packages[@]}"
  install_python_builder
  configure release "-DGRADCOORD_PYTHON=$venv/bin/python"
}

# Installs what is missing, and builds the two programs into build/bin.
build_programs() {
  install_missing "${build_packages[@]}"
  local options=()
  [[ -z $(missing_packages "${test_packages[@]}") ]] ||
    options+=(-DGRADCOORD_TESTS=OFF -DGRADCOORD_BENCHMARKS=OFF)
  has_python_tools || options+=(-DGRADCOORD_PYTHON=)
  configure release "${options[@]}"
  build release gradcoord gradcoord-worker
}
