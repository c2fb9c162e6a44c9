# Says which packages bring what the build lacks, from the table in packages.txt.

set(GRADCOORD_MISSING "")

# gradcoord_needs(NAME CONDITION...) notes the table's row NAME as missing, unless CONDITION holds.
macro(gradcoord_needs name)
  if(NOT (${ARGN}))
    list(APPEND GRADCOORD_MISSING "${name}")
  endif()
endmacro()

# Stops with one message for all that is missing. Without a compiler CMake cannot look for
# libraries, so the commands then install everything that this build uses.
function(gradcoord_stop_if_missing)
  if(NOT GRADCOORD_MISSING)
    return()
  endif()
  set(GRADCOORD_ALL ON)
  set(advice "")
  file(STRINGS "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/packages.txt" rows REGEX "^[^#]")
  foreach(row IN LISTS rows)
    string(REGEX REPLACE " *\\| *" ";" row "${row}")
    list(POP_FRONT row name use from_apt from_conda)
    if(name IN_LIST GRADCOORD_MISSING OR ("C++ compiler" IN_LIST GRADCOORD_MISSING AND GRADCOORD_${use}))
      string(APPEND apt " ${from_apt}")
      if(from_conda)
        string(APPEND conda " ${from_conda}")
      else()
        string(APPEND advice "conda-forge has no ${name}, which only GRADCOORD_${use} needs.\n")
      endif()
    endif()
  endforeach()
  if(conda)
    string(PREPEND advice "In a conda environment:\n  conda install -c conda-forge${conda}\n")
  endif()
  if(SKBUILD)
    string(APPEND advice "Or install a wheel from scripts/wheel, which needs none of these.\n")
  endif()
  list(JOIN GRADCOORD_MISSING ", " names)
  message(FATAL_ERROR "gradcoord cannot be built without these, which were not found:\n  ${names}\n"
    "On Debian or Ubuntu:\n  apt-get install${apt}\n${advice}")
endfunction()

# Stands before enable_language, whose own error names no package.
function(gradcoord_need_compiler)
  find_program(compiler NAMES c++ g++ CC icpx clang++ NO_CACHE)
  gradcoord_needs("C++ compiler"
    compiler OR CMAKE_CXX_COMPILER OR CMAKE_TOOLCHAIN_FILE OR DEFINED ENV{CXX})
  gradcoord_stop_if_missing()
endfunction()
