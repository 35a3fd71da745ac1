# A project of its own, as yours would be. It uses an installed Flashtape (-DCMAKE_PREFIX_PATH=PREFIX), or
# builds one from a repository (-DFLASHTAPE_REPOSITORY=URL).
cmake_minimum_required(VERSION 3.25)
project(flashtape_examples LANGUAGES CXX)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

if(FLASHTAPE_REPOSITORY)
  include(FetchContent)
  set(FLASHTAPE_PROGRAM ON CACHE BOOL "")  # for flashtape::program
  FetchContent_Declare(flashtape GIT_REPOSITORY ${FLASHTAPE_REPOSITORY} GIT_TAG HEAD)
  FetchContent_MakeAvailable(flashtape)
else()
  find_package(flashtape REQUIRED)
endif()

# Training loops of your own.
foreach(example train_gpt dpo)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE flashtape::flashtape)
endforeach()

# Models of your own, which get the commands of the flashtape program.
foreach(example vision_transformer mixture_of_experts)
  add_executable(${example} ${example}.cpp)
  target_link_libraries(${example} PRIVATE flashtape::program)
  target_compile_options(${example} PRIVATE -Wall -Wextra)
endforeach()

# The programs of docs/lessons. Each checks what its lesson claims, and ctest runs them all.
enable_testing()
function(add_lesson source)
  cmake_path(GET source STEM name)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE flashtape::engine)
  target_compile_options(${name} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
  add_test(NAME ${name} COMMAND ${name})
  set_tests_properties(${name} PROPERTIES TIMEOUT 30 SKIP_RETURN_CODE 77)
endfunction()

foreach(lesson 1_tape 2_quadratic 3_online_softmax 7_own_model 8_step 9_patterns)
  add_lesson(${lesson}.cpp)
endforeach()
target_link_libraries(7_own_model PRIVATE flashtape::flashtape)
target_link_libraries(8_step PRIVATE flashtape::flashtape)

# These two write their tiles with Eigen.
find_package(Eigen3 3.4 QUIET)
if(Eigen3_FOUND)
  foreach(lesson 4_tiling 5_backward)
    add_lesson(${lesson}.cpp)
    target_link_libraries(${lesson} PRIVATE Eigen3::Eigen)
  endforeach()
else()
  message(WARNING "Eigen 3.4 was not found, so lessons 4 and 5 are left out")
endif()

# Lesson 6 has a kernel of its own. An installed Flashtape that was built with CUDA has found the toolkit.
if(CUDAToolkit_FOUND AND CUDAToolkit_NVCC_EXECUTABLE)
  if(NOT CMAKE_CUDA_COMPILER AND NOT DEFINED ENV{CUDACXX})
    set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE})
  endif()
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  endif()
  enable_language(CUDA)
  if(NOT CMAKE_CUDA20_STANDARD_COMPILE_OPTION)  # CMake 3.25.1 does not know that nvcc has C++20
    set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
    set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
  endif()
  set(CMAKE_CUDA_STANDARD 20)
  add_lesson(6_gpu_ladder.cu)
endif()
