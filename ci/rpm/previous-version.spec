# An earlier build of python3-nccl4py for the upgrade test: the files of the RPM %%{current}, and
# one module that has since been dropped.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none

Name:           python3-nccl4py
Version:        %{current_version}
Release:        0
Summary:        A made-up earlier build
License:        Apache-2.0
AutoReqProv:    no

%description
Exists to be upgraded.

%install
cd %{buildroot}
rpm2cpio %{current} | cpio --extract --make-directories '.%{python3_sitearch}/*' '.%{_bindir}/*'
touch .%{python3_sitearch}/nccl/dropped.py

%files
%{_bindir}/*
%{python3_sitearch}/*
