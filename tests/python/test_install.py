import subprocess

from support import ROOT


def output_of(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_a_cmake_project_builds_against_the_installed_package(tmp_path):
    prefix, build = tmp_path / "prefix", tmp_path / "build"
    output_of("cmake", "--install", ROOT / "build", "--prefix", prefix)
    assert "sparseswaps" in output_of(prefix / "bin" / "palmette", "methods", env={})
    options = ["-GNinja", "-DCMAKE_CXX_COMPILER=clang++", f"-DCMAKE_PREFIX_PATH={prefix}"]
    output_of("cmake", "-S", ROOT / "tests" / "consumer", "-B", build, *options)
    output_of("cmake", "--build", build)
    printed = output_of(build / "consumer", cwd=tmp_path)
    assert "kept 16" in printed and "there is no folder './nowhere'" in printed


def test_the_built_command_takes_no_library_from_the_working_folder(tmp_path):
    (tmp_path / "libc10.so").write_text("not a library")
    assert "sparseswaps" in output_of("palmette", "methods", cwd=tmp_path)
