//! Which outside programs are needed, in which versions, and where they can be had.

use std::fmt;

use self::Source::{CondaForge, Debian};

type Version = (u32, u32);

/// The package specifications below name this version too.
pub const KUBERNETES: Version = (1, 34);
const SERVER: Source = CondaForge("kubernetes-server=1.34");
const NODE: Source = CondaForge("kubernetes-node=1.34");
const CLIENT: Source = CondaForge("kubernetes-client=1.34");

/// For a control plane and a bus, which any user can run.
pub const CONTROL_PLANE: &[Tool] = &[
    tool("etcd", CondaForge("etcd")).at_least((3, 4), &["--version"]),
    tool("kube-apiserver", SERVER).kubernetes(&["--version"]),
    tool("kube-controller-manager", SERVER).kubernetes(&["--version"]),
    tool("kubectl", CLIENT).kubernetes(&["version", "--client"]),
    tool("nats-server", Debian("nats-server")).at_least((2, 9), &["--version"]),
    tool("openssl", Debian("openssl")).at_least((3, 0), &["version"]),
];

/// For nodes that run Pods.
pub const NODES: &[Tool] = &[
    tool("kube-scheduler", SERVER).kubernetes(&["--version"]),
    tool("kubelet", NODE).kubernetes(&["--version"]),
    tool("kube-proxy", NODE).kubernetes(&["--version"]),
    tool("coredns", CondaForge("coredns")).at_least((1, 8), &["-version"]),
    tool("containerd", Debian("containerd")).at_least((1, 6), &["--version"]),
    tool("containerd-shim-runc-v2", Debian("containerd")).at_least((1, 6), &["-v"]),
    tool("ctr", Debian("containerd")).at_least((1, 6), &["--version"]),
    tool("runc", Debian("runc")).at_least((1, 1), &["--version"]),
    tool("busybox", Debian("busybox-static")),
    tool("ip", Debian("iproute2")),
    tool("iptables", Debian("iptables")),
    tool("iptables-restore", Debian("iptables")),
    tool("iptables-save", Debian("iptables")),
    tool("nsenter", Debian("util-linux")),
    tool("setsid", Debian("util-linux")),
    cni_plugin("bridge"),
    cni_plugin("host-local"),
    cni_plugin("loopback"),
];

/// For finding out whether this user can have nodes at all.
pub const NAMESPACES: &[Tool] = &[tool("unshare", Debian("util-linux"))];

pub const IMAGES: &[Tool] = &[tool("strip", Debian("binutils"))];

/// For judging certificates, PKCS#12 stores, also as another user, alert rules and the chart.
pub const JUDGES: &[Tool] = &[
    tool("helm", CondaForge("kubernetes-helm")).at_least((3, 14), &["version", "--short"]),
    tool("promtool", Debian("prometheus")),
    tool("java", CondaForge("openjdk")).at_least((17, 0), &["--version"]),
    tool("keytool", CondaForge("openjdk")),
    tool("node", CondaForge("nodejs")).at_least((18, 0), &["--version"]),
    // The version is the library's.
    tool("python3", CondaForge("cryptography")).at_least(
        (45, 0),
        &["-c", "import cryptography as it; print(it.__version__)"],
    ),
    tool("setpriv", Debian("util-linux")),
];

/// For the image that runs the manual's recipes.
pub const SERVERS: &[Tool] = &[
    tool("haproxy", Debian("haproxy")),
    tool("nginx", Debian("nginx")),
    file("postgres", "/usr/lib/postgresql/*/bin", "postgresql"),
    file("psql", "/usr/lib/postgresql/*/bin", "postgresql-client"),
];

/// For the keytab-maker's image.
pub const KERBEROS_CLIENTS: &[Tool] = &[
    tool("kadmin", Debian("krb5-user")),
    tool("kinit", Debian("krb5-user")),
    tool("ldapmodify", Debian("ldap-utils")),
    tool("ldapsearch", Debian("ldap-utils")),
    file(
        SASL_PLUGIN,
        "/usr/lib/{triplet}/sasl2",
        "libsasl2-modules-gssapi-mit",
    ),
];
pub const SASL_PLUGIN: &str = "libgssapiv2.so";

/// For the tests' own MIT realm and Active Directory domain.
pub const KERBEROS_SERVERS: &[Tool] = &[
    tool("klist", Debian("krb5-user")),
    tool("kvno", Debian("krb5-user")),
    tool("krb5kdc", Debian("krb5-kdc")),
    tool("kadmind", Debian("krb5-admin-server")),
    tool("samba", Debian("samba")),
    tool("samba-tool", Debian("samba-common-bin")),
    file(
        "samba_dsdb.so",
        "/usr/lib/{triplet}/samba/ldb",
        "samba-ad-dc",
    ),
    file(
        "provision.ldif",
        "/usr/share/samba/setup",
        "samba-ad-provision",
    ),
];

/// For the tests and the benchmark of classes under Vault.
pub const VAULT: &[Tool] = &[tool("vault", CondaForge("vault")).at_least((1, 19), &["version"])];

/// For the tests of the Workload API: py-spiffe, and an ordinary JWT library.
pub const PYTHON_LIBRARIES: &[&str] = &["spiffe==0.3.2", "pyjwt==2.15.1"];

/// For making a release.
pub const RELEASE: &[Tool] = &[
    tool("helm", CondaForge("kubernetes-helm")).at_least((3, 14), HELM_VERSION),
    tool("kubectl", CLIENT).kubernetes(&["version", "--client"]),
    tool("readelf", Debian("binutils")),
    tool("strip", Debian("binutils")),
];
pub const PUSH: &[Tool] = &[tool("skopeo", CondaForge("skopeo")).at_least((1, 13), &["--version"])];

/// For building on a machine of the other architecture.
pub const CROSS_TO_ARM64: &[Tool] = &[
    tool("aarch64-linux-gnu-gcc", Debian("gcc-aarch64-linux-gnu")),
    tool("aarch64-linux-gnu-ar", Debian("binutils-aarch64-linux-gnu")),
    tool(
        "aarch64-linux-gnu-strip",
        Debian("binutils-aarch64-linux-gnu"),
    ),
    file(
        "libc.so",
        "/usr/aarch64-linux-gnu/lib",
        "libc6-dev-arm64-cross",
    ),
];
pub const CROSS_TO_AMD64: &[Tool] = &[
    tool("x86_64-linux-gnu-gcc", Debian("gcc-x86-64-linux-gnu")),
    tool("x86_64-linux-gnu-ar", Debian("binutils-x86-64-linux-gnu")),
    tool(
        "x86_64-linux-gnu-strip",
        Debian("binutils-x86-64-linux-gnu"),
    ),
    file(
        "libc.so",
        "/usr/x86_64-linux-gnu/lib",
        "libc6-dev-amd64-cross",
    ),
];

/// For trying a release.
pub const REGISTRY: &[Tool] = &[tool("docker-registry", Debian("docker-registry"))];
pub const EMULATORS: &[Tool] = &[
    tool("qemu-aarch64-static", Debian("qemu-user-static")),
    tool("qemu-x86_64-static", Debian("qemu-user-static")),
];
pub const HELM_3: &[Tool] =
    &[tool("helm", CondaForge("kubernetes-helm=3.19")).exactly((3, 19), HELM_VERSION)];
pub const HELM_4: &[Tool] =
    &[tool("helm", CondaForge("kubernetes-helm=4.2")).exactly((4, 2), HELM_VERSION)];
const HELM_VERSION: &[&str] = &["version", "--short"];

pub const NEXTEST: &[Tool] = &[tool("cargo-nextest", CondaForge("cargo-nextest>=0.9.132"))];
pub const LINTERS: &[Tool] = &[tool("shellcheck", Debian("shellcheck"))];
pub const CARGO_DENY: &[Tool] = &[tool("cargo-deny", CondaForge("cargo-deny=0.19"))];

pub struct Tool {
    pub name: &'static str,
    pub source: Source,
    pub version: Option<Requirement>,
    pub is_cni_plugin: bool,
    /// Where it is, if it is not a program on PATH. `*` stands for the directory of a version.
    dir: Option<&'static str>,
}

#[derive(Clone, Copy)]
pub enum Source {
    CondaForge(&'static str),
    Debian(&'static str),
}

pub struct Requirement {
    /// The arguments that make the program print its version.
    pub probe: &'static [&'static str],
    version: Version,
    or_later: bool,
}

const fn tool(name: &'static str, source: Source) -> Tool {
    Tool {
        name,
        source,
        version: None,
        is_cni_plugin: false,
        dir: None,
    }
}

const fn file(name: &'static str, dir: &'static str, package: &'static str) -> Tool {
    Tool {
        dir: Some(dir),
        ..tool(name, Debian(package))
    }
}

const fn cni_plugin(name: &'static str) -> Tool {
    Tool {
        is_cni_plugin: true,
        ..tool(name, Debian("containernetworking-plugins"))
    }
}

impl Tool {
    const fn at_least(self, version: Version, probe: &'static [&'static str]) -> Self {
        Self {
            version: Some(Requirement {
                probe,
                version,
                or_later: true,
            }),
            ..self
        }
    }

    const fn kubernetes(self, probe: &'static [&'static str]) -> Self {
        self.exactly(KUBERNETES, probe)
    }

    const fn exactly(self, version: Version, probe: &'static [&'static str]) -> Self {
        Self {
            version: Some(Requirement {
                probe,
                version,
                or_later: false,
            }),
            ..self
        }
    }

    pub fn fixed_path(&self) -> Option<String> {
        Some(format!(
            "{}/{}",
            self.dir?.replace("{triplet}", &super::triplet()),
            self.name
        ))
    }

    /// The program's name in its package. Debian makes the plain iptables names on installation.
    pub fn packaged_name(&self) -> String {
        self.name.replace("iptables", "iptables-nft")
    }
}

impl fmt::Display for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)?;
        if let Some(Requirement {
            version: (major, minor),
            or_later,
            ..
        }) = self.version
        {
            write!(
                f,
                " {major}.{minor}{}",
                if or_later { " or later" } else { "" }
            )?;
        }
        if self.is_cni_plugin {
            f.write_str(", a CNI plugin, in /opt/cni/bin")?;
        }
        match self.source {
            CondaForge(package) => write!(f, " (conda-forge package {package})"),
            Debian(package) => write!(f, " (Debian package {package})"),
        }
    }
}

impl Requirement {
    pub fn is_met_by(&self, banner: &str) -> bool {
        first_version(banner)
            .is_some_and(|found| found == self.version || (self.or_later && found > self.version))
    }
}

fn first_version(banner: &str) -> Option<Version> {
    banner
        .split(|c: char| !c.is_ascii_digit() && c != '.')
        .find_map(|word| {
            let mut parts = word.split('.');
            Some((parts.next()?.parse().ok()?, parts.next()?.parse().ok()?))
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_found_in_banners() {
        for (banner, version) in [
            (
                "Client Version: v1.32.4-dispatcher\nKustomize Version: v5.5.0",
                Some((1, 32)),
            ),
            (
                "containerd github.com/containerd/containerd/v2 1.6.20~ds1",
                Some((1, 6)),
            ),
            ("CoreDNS-1.11.4\nlinux/amd64, go1.17", Some((1, 11))),
            ("unknown flag", None),
        ] {
            assert_eq!(first_version(banner), version, "{banner}");
        }
    }

    #[test]
    fn only_open_requirements_accept_later_versions() {
        let requirement = |or_later| Requirement {
            probe: &[],
            version: (1, 9),
            or_later,
        };
        assert!(requirement(false).is_met_by("v1.9.3"));
        assert!(!requirement(false).is_met_by("v1.10.0"));
        assert!(requirement(true).is_met_by("v1.10.0"));
        assert!(!requirement(true).is_met_by("v1.8.9"));
    }

    #[test]
    fn packages_match_the_required_kubernetes_version() {
        let suffix = format!("={}.{}", KUBERNETES.0, KUBERNETES.1);
        for source in [SERVER, NODE, CLIENT] {
            assert!(matches!(source, CondaForge(package) if package.ends_with(&suffix)));
        }
    }
}
