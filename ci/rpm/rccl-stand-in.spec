# An empty STAND-IN for Fedora's package, to test what dnf resolves.
Name:           rccl
Version:        0
Release:        1
Summary:        Empty stand-in for RCCL
License:        Apache-2.0
Provides:       librccl.so.1()(64bit)

%description
Holds no files.

%files
