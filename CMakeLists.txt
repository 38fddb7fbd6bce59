# Builds libfastopt, shared and static, with no Python. See docs/embedding.md.
cmake_minimum_required(VERSION 3.19)

file(STRINGS csrc/fastopt.h abi_line REGEX "^#define FASTOPT_ABI_VERSION ")
string(REGEX MATCH "[0-9]+" abi_version "${abi_line}")
project(fastopt VERSION ${abi_version} LANGUAGES C
        DESCRIPTION "Gradient-descent update kernels on buffers that the caller owns")

if(MSVC)
    message(FATAL_ERROR "fastopt needs GCC's vector extensions: use MinGW's gcc or clang")
endif()

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)
set(THREADS_PREFER_PTHREAD_FLAG ON)
find_package(Threads REQUIRED)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS csrc/*.c)
list(FILTER sources EXCLUDE REGEX "/csrc/python/[^/]*$")
file(STRINGS csrc/flags.txt flags)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS csrc/flags.txt csrc/fastopt.h)

add_library(fastopt_objects OBJECT ${sources})
target_compile_options(fastopt_objects PRIVATE ${flags})
target_link_libraries(fastopt_objects PRIVATE Threads::Threads)
set_target_properties(fastopt_objects PROPERTIES POSITION_INDEPENDENT_CODE ON)

add_library(fastopt SHARED $<TARGET_OBJECTS:fastopt_objects>)
add_library(fastopt_static STATIC $<TARGET_OBJECTS:fastopt_objects>)
set_target_properties(fastopt PROPERTIES SOVERSION ${abi_version})
set_target_properties(fastopt_static PROPERTIES OUTPUT_NAME fastopt)

if(WIN32) # which has no visibility: a DLL exports the names in a list
    file(READ csrc/fastopt.h header)
    string(REGEX MATCHALL "\nFASTOPT_API [^(]*" declarations "${header}")
    list(TRANSFORM declarations REPLACE ".*[ *]" "")
    list(JOIN declarations "\n" exports)
    file(CONFIGURE OUTPUT fastopt.def CONTENT "EXPORTS\n${exports}\n")
    target_sources(fastopt PRIVATE ${PROJECT_BINARY_DIR}/fastopt.def)
endif()

# A copy of its own keeps the private headers off the include path of add_subdirectory's users.
configure_file(csrc/fastopt.h include/fastopt.h COPYONLY)
foreach(library fastopt fastopt_static)
    add_library(fastopt::${library} ALIAS ${library})
    target_link_libraries(${library} PRIVATE Threads::Threads m)
    target_include_directories(${library} INTERFACE
        $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/include>
        $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
endforeach()

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/fastopt)
# Sources that were written for an earlier ABI compile against a later one.
write_basic_package_version_file(fastopt-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(TARGETS fastopt fastopt_static EXPORT fastopt-targets)
install(FILES csrc/fastopt.h TYPE INCLUDE)
install(EXPORT fastopt-targets NAMESPACE fastopt:: DESTINATION ${package_folder})
install(FILES cmake/fastopt-config.cmake ${PROJECT_BINARY_DIR}/fastopt-config-version.cmake
        DESTINATION ${package_folder})

# Paths in the .pc file are relative to it, so that the installed tree can move.
file(RELATIVE_PATH include_from_lib ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(cmake/fastopt.pc.in fastopt.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/fastopt.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
