# A project of its own, which builds a program of the first release against an installed Flashtape:
#   cmake -S tests/release -B FOLDER -DCMAKE_PREFIX_PATH=PREFIX && cmake --build FOLDER && ctest --test-dir FOLDER
cmake_minimum_required(VERSION 3.25)
project(flashtape_released_client LANGUAGES CXX)
find_package(flashtape 0.1 REQUIRED)

add_executable(client client.cpp headers.cpp)
target_link_libraries(client PRIVATE flashtape::flashtape)
enable_testing()
add_test(NAME client COMMAND client ${PROJECT_BINARY_DIR}/scratch)
