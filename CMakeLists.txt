cmake_minimum_required(VERSION 3.18)
project(inferry LANGUAGES CXX)

option(INFERRY_CHECKS "Build the kernel checks instead of the Python module" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
find_package(Threads REQUIRED)

add_library(engine STATIC native/arena.cpp native/dispatch.cpp native/packed_matrix.cpp
                          native/pool.cpp native/program_adapters.cpp native/program_attention.cpp
                          native/program_build.cpp native/program_experts.cpp
                          native/program_recurrent.cpp native/program_run.cpp)
# Left to fuse multiplies and adds itself, a compiler may round a row differently in tiles of
# different heights.
set(ARITHMETIC -ffp-contract=off -fno-math-errno -fno-trapping-math -fno-strict-aliasing)
target_compile_options(engine PRIVATE ${ARITHMETIC} -Wall -Wextra)
target_link_libraries(engine PUBLIC Threads::Threads)

function(add_kernels name)
  add_library(${name} OBJECT native/kernels/table.cpp)
  target_compile_definitions(${name} PRIVATE INFERRY_ISA=${name})
  target_compile_options(${name} PRIVATE ${ARITHMETIC} -Wall -Wextra ${ARGN})
  target_sources(engine PRIVATE $<TARGET_OBJECTS:${name}>)
endfunction()

add_kernels(portable -DINFERRY_PORTABLE)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
  set(AVX2 -mavx2 -mfma -mf16c)
  set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
  add_kernels(avx2 ${AVX2})
  add_kernels(avx512vnni ${AVX512})
  add_kernels(avx512 ${AVX512} -mavx512bf16)
  if(CMAKE_SYSTEM_NAME STREQUAL Linux)
    add_kernels(amx ${AVX512} -mavx512bf16 -DINFERRY_AMX)
  endif()
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  add_kernels(neon -march=armv8.2-a+dotprod)
endif()

if(INFERRY_CHECKS)
  add_kernels(amx_model -DINFERRY_PORTABLE -DINFERRY_AMX_MODEL)
  add_executable(checks native/tests/checks.cpp)
  target_link_libraries(checks PRIVATE engine)
else()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(_native NOMINSIZE native/module.cpp)
  target_link_libraries(_native PRIVATE engine)
  install(TARGETS _native LIBRARY DESTINATION inferry/engine)

  set(SCHEMA ${CMAKE_CURRENT_BINARY_DIR}/_triton_schema.py)
  add_custom_target(schema ALL VERBATIM COMMAND ${Python_EXECUTABLE}
                    ${CMAKE_CURRENT_SOURCE_DIR}/scripts/triton_schema.py ${SCHEMA})
  install(FILES ${SCHEMA} DESTINATION inferry/repository)
endif()
