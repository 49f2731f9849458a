//! `cargo xtask interop`: Keyrail beside the real programs that CI has only stand-ins for.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::cluster::Cluster;
use crate::command::Run;
use crate::trials::{on_cluster, test_command};
use crate::workspace::{Profile, Workspace};

/// The paths of the programs. Those in Go must be static, as some run in Pods.
#[derive(clap::Args)]
pub struct Programs {
    /// Zalando's postgres-operator. The machine must have Debian's postgresql and patroni. May be
    /// repeated
    #[arg(long)]
    postgres_operator: Vec<PathBuf>,
    /// How late that operator's environment Secret comes, in seconds
    #[arg(long, value_delimiter = ',', default_value = "5,60,660")]
    late: Vec<u32>,
    /// Run that operator without finalizers. With them, 1.15 removes a cluster only at its next
    /// sync
    #[arg(long)]
    no_finalizers: bool,
    /// cert-manager's controller
    #[arg(long, requires = "cert_manager_crds")]
    cert_manager: Option<PathBuf>,
    /// A file or folder with its CRDs
    #[arg(long, requires = "cert_manager")]
    cert_manager_crds: Option<PathBuf>,
    /// Its webhook
    #[arg(long)]
    cert_manager_webhook: Option<PathBuf>,
    /// Its CSI driver
    #[arg(long)]
    cert_manager_driver: Option<PathBuf>,
    /// SPIRE's server
    #[arg(long)]
    spire_server: Option<PathBuf>,
    /// Vault's server
    #[arg(long)]
    vault: Option<PathBuf>,
    /// Vault's CSI provider
    #[arg(long)]
    vault_provider: Option<PathBuf>,
    /// AWS's CSI provider
    #[arg(long)]
    aws_provider: Option<PathBuf>,
    /// moto_server, a mock of AWS
    #[arg(long)]
    moto: Option<PathBuf>,
    /// Helm
    #[arg(long)]
    helm: Option<PathBuf>,
    /// Envoy. It runs in Pods, with this machine's C library
    #[arg(long)]
    envoy: Option<PathBuf>,
    /// A JDK's java, under /usr. It runs in Pods, beside nginx and PostgreSQL
    #[arg(long)]
    java: Option<PathBuf>,
}

struct Scenario<'a> {
    /// Selects its tests in `e2e/tests/interop`.
    tests: &'static str,
    /// By flag.
    programs: Vec<(&'static str, Option<&'a PathBuf>)>,
}

impl Programs {
    fn scenarios(&self) -> Vec<Scenario<'_>> {
        let mut operators: Vec<_> = self.postgres_operator.iter().map(Some).collect();
        operators.extend(operators.is_empty().then_some(None));
        let signer = [
            ("cert-manager", self.cert_manager.as_ref()),
            ("cert-manager-crds", self.cert_manager_crds.as_ref()),
        ];
        let beside_it = [
            ("cert-manager-webhook", self.cert_manager_webhook.as_ref()),
            ("cert-manager-driver", self.cert_manager_driver.as_ref()),
        ];
        let vault = ("vault", self.vault.as_ref());
        let postgres = operators
            .into_iter()
            .map(|path| ("postgres::", vec![("postgres-operator", path)]));
        let others = [
            ("cert_manager::ca_", signer.to_vec()),
            ("cert_manager::vault_", [&signer[..], &[vault]].concat()),
            (
                "providers::vault_",
                vec![("vault-provider", self.vault_provider.as_ref()), vault],
            ),
            (
                "providers::aws_",
                vec![
                    ("aws-provider", self.aws_provider.as_ref()),
                    ("moto", self.moto.as_ref()),
                ],
            ),
            ("issuing::", [signer, beside_it].concat()),
            (
                "spire::",
                vec![("spire-server", self.spire_server.as_ref())],
            ),
            ("helm::", vec![("helm", self.helm.as_ref())]),
            ("envoy::", vec![("envoy", self.envoy.as_ref())]),
            ("unattended::", vec![("java", self.java.as_ref())]),
        ];
        postgres
            .chain(others)
            .map(|(tests, programs)| Scenario { tests, programs })
            .collect()
    }
}

impl Scenario<'_> {
    fn lacks(&self) -> Vec<String> {
        self.programs
            .iter()
            .filter(|(_, path)| path.is_none())
            .map(|(flag, _)| format!("--{flag}"))
            .collect()
    }

    fn variables(&self) -> Result<Vec<(String, PathBuf)>> {
        let variable = |flag: &str, path: &Path| {
            let whole = path
                .canonicalize()
                .with_context(|| format!("--{flag}: cannot find {}", path.display()))?;
            Ok((
                format!("KEYRAIL_INTEROP_{}", flag.to_uppercase().replace('-', "_")),
                whole,
            ))
        };
        self.programs
            .iter()
            .filter_map(|(flag, path)| Some(variable(flag, (*path)?)))
            .collect()
    }

    fn title(&self) -> String {
        let paths = self
            .programs
            .iter()
            .filter_map(|(_, path)| Some((*path)?.file_name()?.to_string_lossy()));
        format!(
            "{} ({})",
            self.tests.trim_end_matches([':', '_']),
            paths.collect::<Vec<_>>().join(", ")
        )
    }
}

pub fn run(workspace: &Workspace, programs: &Programs) -> Result<()> {
    let (possible, impossible): (Vec<_>, Vec<_>) = programs
        .scenarios()
        .into_iter()
        .partition(|it| it.lacks().is_empty());
    let variables = possible
        .iter()
        .map(Scenario::variables)
        .collect::<Result<Vec<_>>>()?;
    let late = programs
        .late
        .iter()
        .map(u32::to_string)
        .collect::<Vec<_>>()
        .join(",");
    let mut outcomes = Vec::new();
    let run_all = |cluster: &Cluster| {
        cluster.load_database_image()?;
        cluster.load_recipes_image()?;
        for (scenario, variables) in possible.iter().zip(variables) {
            let mut command = test_command(workspace, cluster, "interop", scenario.tests)?;
            command.envs(variables).env("KEYRAIL_INTEROP_LATE", &late);
            command.env(
                "KEYRAIL_INTEROP_NO_FINALIZERS",
                programs.no_finalizers.to_string(),
            );
            outcomes.push((scenario, command.run().is_ok()));
        }
        Ok(())
    };
    if !possible.is_empty() {
        on_cluster(workspace, Profile::Debug, run_all)?;
    }
    for (scenario, has_passed) in &outcomes {
        println!(
            "{:9}{}",
            if *has_passed { "passed" } else { "FAILED" },
            scenario.title()
        );
    }
    for scenario in impossible {
        println!(
            "not run  {}: give {}",
            scenario.tests.trim_end_matches([':', '_']),
            scenario.lacks().join(" and ")
        );
    }
    ensure!(!outcomes.is_empty(), "no scenario has its programs");
    ensure!(
        outcomes.iter().all(|(_, has_passed)| *has_passed),
        "a scenario failed"
    );
    Ok(())
}
