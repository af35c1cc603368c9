cmake_minimum_required(VERSION 3.18...4.1)
project(kvatlas LANGUAGES CXX)

option(KVATLAS_WERROR "Treat compiler warnings in the native core as errors" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
find_package(nanobind CONFIG REQUIRED)

# NOMINSIZE: nanobind would otherwise optimise the hot loops for size.
nanobind_add_module(_core NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS
                    native/module.cpp native/routing_module.cpp native/table.cpp
                    native/matching_module.cpp native/rank_set.cpp)
target_compile_options(_core PRIVATE -Wall -Wextra -Wpedantic -Wconversion -Wshadow
                       $<$<BOOL:${KVATLAS_WERROR}>:-Werror>)

install(TARGETS _core LIBRARY DESTINATION kvatlas/_native)
