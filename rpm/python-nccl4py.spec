%global sdist_version 0.8.0
%global build_number 1

# The import check and the selftest always run.
%bcond tests 1

# The host backend is private: it is opened by its path, and nothing may link to it.
%global __provides_exclude_from ^%{python3_sitearch}/nccl/.*\\.so$

Name:           python-nccl4py
Version:        0.8.0
Release:        %{build_number}%{?dist}
Summary:        Python bindings for RCCL, the GPU collectives library of ROCm

License:        Apache-2.0
# The nccl4py on PyPI is NVIDIA's, so %%{pypi_source} would fetch another project.
URL:            https://example.invalid/nccl4py-rocm
Source:         %{url}/releases/%{sdist_version}-%{build_number}/nccl4py-%{sdist_version}.tar.gz

# The architectures that the project builds and tests.
ExclusiveArch:  x86_64 aarch64

BuildRequires:  gcc
BuildRequires:  python3-devel
# For %%pyproject_patch_dependency
BuildRequires:  pyproject-rpm-macros >= 1.20
%if %{with tests}
# Not the whole "test" dependency group, which also has coverage and MPI tools.
BuildRequires:  python3dist(cloudpickle)
BuildRequires:  python3dist(hypothesis)
BuildRequires:  python3dist(pytest)
BuildRequires:  python3dist(pytest-timeout)
%endif

%global _description %{expand:
Collective operations (all-reduce, broadcast, all-to-all and the rest) on AMD
GPUs from Python, with the interface of nccl4py. They take PyTorch, CuPy and
other DLPack arrays. On a machine with no GPU, a built-in host backend runs the
same programs on NumPy arrays.}

%description %_description

%package -n     python3-nccl4py
Summary:        %{summary}
%py_provides    python3-nccl
# RCCL and hip-python exist for x86_64 only, and the host backend needs neither.
%ifarch x86_64
# Opened at run time, where the dependency generator cannot see it.
Recommends:     librccl.so.1()(64bit)
# For the Device, Stream and Buffer objects. Fedora has none: see python-hip-python.spec.
Recommends:     python3dist(hip-python) >= 6.2
%endif

%description -n python3-nccl4py %_description


%prep
%autosetup -n nccl4py-%{sdist_version}
# A weak dependency here, so that the package builds and installs on stock Fedora.
%pyproject_patch_dependency hip-python:ignore


%generate_buildrequires
%pyproject_buildrequires


%build
# debugedit would rewrite this folder too, but the build IDs would still depend on it.
%set_build_flags
CFLAGS="$CFLAGS -fdebug-prefix-map=$PWD=%{_usrsrc}/debug/%{name}-%{version}-%{release}.%{_arch}"
# The archive holds no generated C: this runs Cython.
%pyproject_wheel


%install
%pyproject_install
%pyproject_save_files -l nccl


%check
%pyproject_check_import

# The result must not depend on whether the builder has a GPU.
NCCL4PY_BACKEND=host %{py3_test_envvars} %{python3} -m nccl selftest -n 2
%if %{with tests}
NCCL4PY_BACKEND=host %pytest @tests/packaged.txt
%endif


%files -n python3-nccl4py -f %{pyproject_files}
%doc README.md CHANGELOG.md
%{_bindir}/nccl4py


%changelog
* Sat Dec 26 2026 The nccl4py for ROCm contributors <maintainers@example.invalid> - 0.8.0-1
- CHANGELOG.md lists the changes.
