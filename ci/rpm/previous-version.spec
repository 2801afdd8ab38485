# An older python3-nccl4py for the upgrade test: the files of the RPM %%{current}, with one module
# changed, one more that has since been dropped, and metadata under the older version's name.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none

Name:           python3-nccl4py
Version:        0.0.1
Release:        1
Summary:        A made-up older version
License:        Apache-2.0
AutoReqProv:    no

%description
Exists to be upgraded.

%install
cd %{buildroot}
rpm2cpio %{current} | cpio --extract --make-directories '.%{python3_sitearch}/*' '.%{_bindir}/*'
cd .%{python3_sitearch}
mv nccl4py-*.dist-info nccl4py-%{version}.dist-info
echo '__version__ = "%{version}"' > nccl/_version.py
rm nccl/__pycache__/_version.*
touch nccl/dropped.py

%files
%{_bindir}/*
%{python3_sitearch}/*
