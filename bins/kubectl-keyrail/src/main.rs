//! `kubectl keyrail`. It needs only a kubeconfig, and reads objects rather than asking Keyrail,
//! which may be down.

mod classes;
mod cluster;
mod doctor;
mod drivers;
mod events;
mod explain;
#[cfg(test)]
mod fixtures;
mod inspect;
mod migrate;
mod output;
mod policy;
mod rotate;
mod selection;
mod sockets;
mod target;
mod volumes;
mod watch;
mod whois;
mod workload;

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};

use crate::{
    cluster::{Cluster, KubeFlags},
    output::Format,
    target::TargetFlags,
};

const EXPLAIN_EVERY: Duration = Duration::from_secs(2);
/// Longer, because each round may write to the Pods.
const INSPECT_EVERY: Duration = Duration::from_secs(10);

#[derive(Parser)]
#[command(
    version,
    about,
    bin_name = "kubectl keyrail",
    after_help = "Exit status: 0 if all is well, 1 on trouble, 2 on an error."
)]
struct Flags {
    #[command(subcommand)]
    command: Command,

    /// For people or for scripts
    #[arg(
        short,
        long,
        global = true,
        default_value = "table",
        ignore_case = true
    )]
    output: Format,

    #[command(flatten)]
    kube: KubeFlags,
}

#[derive(Subcommand)]
enum Command {
    /// Say why Pods wait and what fixes it, or why a namespace does not go
    #[command(after_help = "Examples:
  kubectl keyrail explain                  all that is stuck in this namespace
  kubectl keyrail explain deploy/web -w    until you stop it
  kubectl keyrail explain sts db -o wide   with every step of every volume
  kubectl keyrail explain class/tls -A     a class, and the Pods that use it")]
    Explain(TargetFlags),
    /// List the SecretClasses that a namespace may use
    Classes,
    /// Check Keyrail's install, components, bus, Leases, webhook trust, CAs, nodes and volumes
    Doctor,
    /// Show the certificates in Pods' files and those that their programs hold, soonest expiry first
    Inspect(inspect::InspectFlags),
    /// Name the running Pod that holds a certificate, or else the one that was given it
    Whois {
        /// A serial number, a SHA-256 fingerprint, a file in PEM or DER, or - for standard input
        certificate: String,
    },
    /// Replace a class's generated CA or hurry a move to a new root, and show the progress
    RotateCa(rotate::RotateFlags),
    /// Take over from secret-operator and the Secrets Store CSI Driver. Without --yes, only show
    /// the plan
    Migrate(migrate::MigrateFlags),
    /// Print a completion script for `kubectl-keyrail`
    Completion { shell: clap_complete::Shell },
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Flags::parse()).await {
        Ok(is_well) => ExitCode::from(u8::from(!is_well)),
        Err(error) => {
            let lines: Vec<_> = format!("{error:#}").lines().map(output::plain).collect();
            anstream::eprintln!("error: {}", lines.join("\n"));
            ExitCode::from(2)
        }
    }
}

async fn run(
    Flags {
        command,
        output,
        kube,
    }: Flags,
) -> Result<bool> {
    let cluster = Cluster::connect(kube);
    match command {
        Command::Explain(flags) => {
            flags.target()?;
            let (cluster, every) = (cluster.await?, flags.watch.then_some(EXPLAIN_EVERY));
            watch::print(output, every, async || {
                explain::explain(&cluster, &flags).await
            })
            .await
        }
        Command::Classes => output.print(&classes::list(&cluster.await?).await?),
        Command::Doctor => output.print(&doctor::examine(&cluster.await?).await?),
        Command::Inspect(flags) => {
            flags.target.target()?;
            let (cluster, every) = (cluster.await?, flags.target.watch.then_some(INSPECT_EVERY));
            watch::print(output, every, async || {
                inspect::inspect(&cluster, &flags).await
            })
            .await
        }
        Command::Whois { certificate } => {
            let sought = whois::Sought::from_argument(&certificate)?;
            output.print(&whois::find(&cluster.await?.snapshot(), sought).await?)
        }
        Command::RotateCa(flags) => rotate::rotate(&cluster.await?, &flags, output).await,
        Command::Migrate(flags) => migrate::migrate(&cluster.await?, &flags, output).await,
        Command::Completion { shell } => {
            clap_complete::generate(
                shell,
                &mut Flags::command(),
                "kubectl-keyrail",
                &mut std::io::stdout(),
            );
            Ok(true)
        }
    }
}
