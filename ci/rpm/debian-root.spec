Name:           debian-root
Version:        1
Release:        1
Summary:        What the throwaway Debian root holds, for RPM's database
License:        Apache-2.0
BuildArch:      noarch
# dnf reads $releasever from this.
Provides:       system-release(releasever) = standin
# The STAND-IN for the macros, at the version that it was compared with.
Provides:       pyproject-rpm-macros = 1.23
# Written by measure_root.py
%include %{_sourcedir}/provides

%description
An empty package whose Provides describe software that Debian's tools installed.

%files
