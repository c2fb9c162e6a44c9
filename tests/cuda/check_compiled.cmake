# cmake -DNVCC=COMMAND -DARCHITECTURES=LIST -DSOURCE=FILE -DKERNELS=N -DFOLDER=DIR -P THIS_FILE
#
# Compiles one file of kernels as the build does, and reads what the compiler made of each.

file(REMOVE_RECURSE "${FOLDER}")
file(MAKE_DIRECTORY "${FOLDER}")
execute_process(
  COMMAND ${NVCC} -fatbin -Xptxas=-v --keep "${SOURCE}"
  WORKING_DIRECTORY "${FOLDER}" RESULT_VARIABLE failed OUTPUT_VARIABLE log ERROR_VARIABLE log)
if(failed)
  message(FATAL_ERROR "nvcc failed:\n${log}")
endif()

# The assembler reports on each kernel once for each architecture.
foreach(architecture IN LISTS ARCHITECTURES)
  string(REGEX MATCHALL "function '[^']*' for '${architecture}'\n[^\n]*\n[^\n]*" reports "${log}")
  list(LENGTH reports count)
  if(NOT count EQUAL KERNELS)
    message(SEND_ERROR "${count} kernels were built for ${architecture}, not ${KERNELS}:\n${log}")
  endif()
  foreach(report IN LISTS reports)
    if(NOT report MATCHES " 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads")
      message(SEND_ERROR "a kernel does not fit in its registers: ${report}")
    endif()
  endforeach()
endforeach()

file(GLOB ptx_file "${FOLDER}/*.ptx")
file(READ "${ptx_file}" ptx)
# Makes a list of the kernels' texts. Semicolons and brackets would confuse it.
string(REGEX REPLACE "[][;]" "" ptx "${ptx}")
string(REPLACE ".entry " ";" kernels "${ptx}")
list(POP_FRONT kernels)
list(LENGTH kernels count)
if(NOT count EQUAL KERNELS)
  message(SEND_ERROR "the PTX has ${count} kernels, not ${KERNELS}")
endif()
foreach(kernel IN LISTS kernels)
  string(REGEX MATCH "^[^(]*" name "${kernel}")
  if(NOT kernel MATCHES "ld\\.global[.a-z]*\\.v4\\.[ub]32")
    message(SEND_ERROR "${name} has no 16-byte load")
  endif()
  if(name MATCHES "ScalePass|AddPass" AND NOT kernel MATCHES "st\\.global[.a-z]*\\.v4\\.[ub]32")
    message(SEND_ERROR "${name} has no 16-byte store")
  endif()
  # The assembler may fuse any of these three that does not name its rounding.
  if(kernel MATCHES "\\.ftz|[ \t](add|sub|mul)\\.f(32|64)")
    message(SEND_ERROR "${name} may flush subnormals or contract: ${CMAKE_MATCH_0}")
  endif()
endforeach()
