# A project of its own, as yours would be. It uses an installed Flashtape (-DCMAKE_PREFIX_PATH=PREFIX), or
# builds one from a repository (-DFLASHTAPE_REPOSITORY=URL).
cmake_minimum_required(VERSION 3.25)
project(flashtape_examples LANGUAGES CXX)

if(FLASHTAPE_REPOSITORY)
  include(FetchContent)
  FetchContent_Declare(flashtape GIT_REPOSITORY ${FLASHTAPE_REPOSITORY} GIT_TAG HEAD)
  FetchContent_MakeAvailable(flashtape)
else()
  find_package(flashtape REQUIRED)
endif()

add_executable(train_gpt train_gpt.cpp)
target_link_libraries(train_gpt PRIVATE flashtape::flashtape)
