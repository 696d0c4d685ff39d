find_package(httplib CONFIG QUIET)  # Without it, nothing is served.
set(libraries ZLIB::ZLIB PkgConfig::unicode)
if(httplib_VERSION VERSION_GREATER_EQUAL 0.43)
  set(without serving/http/httplib_absent.cpp)
else()
  set(without serving/http/httplib_present.cpp)
endif()
add_subject(USES caching LIBRARIES ${libraries} WITHOUT ${without})
if(httplib_VERSION VERSION_GREATER_EQUAL 0.43)  # Only its header is taken, without the encryption and compression that its target would link.
  target_include_directories(palmette_language SYSTEM PRIVATE "${HTTPLIB_INCLUDE_DIR}")
endif()

# The demo's text is compiled in, as one raw string.
file(READ demo/text.txt demo_text)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS demo/text.txt)
file(CONFIGURE OUTPUT demo_text.cpp @ONLY CONTENT [[
namespace palmette::language {
const char* demo_text() { return R"text(@demo_text@)text"; }
}
]])
target_sources(palmette_language PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/demo_text.cpp")
