# Writes the text of FILES to OUTPUT as a C++ string.
set(bytes "")
foreach(file IN LISTS FILES)
  file(READ ${file} hex HEX)
  string(APPEND bytes ${hex})
endforeach()
string(REGEX REPLACE "(..)" "\\\\x\\1" bytes ${bytes})
file(WRITE ${OUTPUT} "namespace ft::cli {\nconst char* demo_text() { return \"${bytes}\"; }\n}\n")
