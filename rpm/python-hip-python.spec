# Repackages AMD's binaries unchanged, so it is for our own repository and not for Fedora.
# Get the wheels that ci/matrix.toml pins for a ROCm release and the system's Python, then:
#
#   rpmbuild -bb --define '_sourcedir FOLDER' --define 'rocm 7.2' \
#       --define 'hip_python_version 7.2.2.562.43' --define 'wheels A.whl [B.whl ...]' THIS.spec
%{!?rocm:%{error:Define rocm, as shown at the top of the spec}}
%{!?hip_python_version:%{error:Define hip_python_version, as shown at the top of the spec}}
%{!?wheels:%{error:Define wheels, as shown at the top of the spec}}

%global next_rocm %{lua:
local major, minor = macros.rocm:match("^(%d+)%.(%d+)$")
print(major .. "." .. (tonumber(minor) + 1))}

# There is no source to go with debug information, and the binaries stay as AMD built them.
%global debug_package %{nil}
%global __strip /bin/true
%global _build_id_links none

Name:           python-hip-python
Version:        %{hip_python_version}
Release:        %autorelease
Summary:        Python bindings for the HIP runtime of ROCm %{rocm}

License:        MIT
URL:            https://github.com/ROCm/hip-python
%{lua:for wheel in macros.wheels:gmatch("%S+") do print("Source: " .. wheel .. "\n") end}

# AMD publishes no other wheels.
ExclusiveArch:  x86_64

BuildRequires:  python3-devel

%global _description %{expand:
The HIP Python bindings, repackaged from the binary wheels that AMD publishes.}

%description %_description

%package -n     python3-hip-python
Summary:        %{summary}
# The bindings fit one release of HIP. This lets dnf choose the version that matches the system's.
Requires:       ((rocm-hip >= %{rocm} with rocm-hip < %{next_rocm}) if rocm-hip)

%description -n python3-hip-python %_description


%prep
%setup -q -c -T
for wheel in %{sources}; do
    %{python3} -m zipfile -e "$wheel" site
done
find site/hip_python-%{version}.dist-info -name LICENSE -exec cp -t . {} +
# Modules, not scripts
find site -name '*.py' -exec sed -i '1{/^#!/d}' {} +


%build
# The wheels are binaries already.


%install
# Without RECORD, pip leaves these files to RPM.
rm site/*.dist-info/RECORD
for info in site/*.dist-info; do
    echo rpm > "$info/INSTALLER"
done
find site -name '*.so' -exec chmod 755 {} +
mkdir -p %{buildroot}%{python3_sitearch}
cp -a site/* %{buildroot}%{python3_sitearch}


%check
%{py3_test_envvars} %{python3} -c 'from hip import hip; hip.hipGetDeviceCount'


%files -n python3-hip-python
%license LICENSE
%{python3_sitearch}/hip/
%{python3_sitearch}/hip_python-%{version}.dist-info/
# From ROCm 10, hip-python is a thin layer over two more wheels.
%if v"%{rocm}" >= v"10.0"
%{python3_sitearch}/rocm/
%{python3_sitearch}/rocm_bindings_core-%{version}.dist-info/
%{python3_sitearch}/rocm_bindings_hip-%{version}.dist-info/
%endif


%changelog
%autochangelog
