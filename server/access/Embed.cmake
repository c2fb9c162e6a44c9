# cmake -DINPUT=FILE -DOUTPUT=FILE -P Embed.cmake: writes a file's bytes as an array's elements.
file(READ "${INPUT}" bytes HEX)
string(REGEX REPLACE "(..)" "0x\\1," bytes "${bytes}")
file(WRITE "${OUTPUT}" "${bytes}\n")
