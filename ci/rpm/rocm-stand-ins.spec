# Empty STAND-INS for Fedora's packages of ROCm %%{rocm}, to test what dnf resolves.
Name:           rocm-hip
Version:        %{rocm}.0
Release:        1
Summary:        Empty stand-in for the HIP runtime
License:        Apache-2.0

%description
Holds no files.

%package -n     rccl
Summary:        Empty stand-in for RCCL
Provides:       librccl.so.1()(64bit)
Requires:       rocm-hip = %{version}

%description -n rccl
Holds no files.

%files

%files -n rccl
