# Gives `target` a function `const char* NAMESPACE::NAME()`, which returns the text of the files that follow.
function(flashtape_embed_text target namespace name)
  set(output ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  add_custom_command(OUTPUT ${output} DEPENDS ${ARGN} ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
    COMMAND ${CMAKE_COMMAND} "-DFILES=${ARGN}" -DNAMESPACE=${namespace} -DNAME=${name} -DOUTPUT=${output}
      -P ${CMAKE_CURRENT_FUNCTION_LIST_FILE}
    VERBATIM)
  target_sources(${target} PRIVATE ${output})
endfunction()

# That command runs this part. Deep indentation is cut, or the demo's samples would be mostly spaces.
if(CMAKE_SCRIPT_MODE_FILE)
  set(bytes "")
  foreach(file IN LISTS FILES)
    file(READ ${file} text)
    string(REGEX REPLACE "\n     +" "\n    " text "${text}")
    string(HEX "${text}" hex)
    string(APPEND bytes ${hex})
  endforeach()
  string(REGEX REPLACE "(..)" "\\\\x\\1" bytes ${bytes})
  file(WRITE ${OUTPUT} "namespace ${NAMESPACE} {\nconst char* ${NAME}() { return \"${bytes}\"; }\n}\n")
endif()
