//! `kubectl keyrail`. It needs only a kubeconfig, and reads objects rather than asking Keyrail,
//! which may be down.

mod cluster;
mod doctor;
mod explain;
#[cfg(test)]
mod fixtures;
mod inspect;
mod migrate;
mod output;
mod rotate;

use std::{process::ExitCode, time::Duration};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use keyrail_volume::{ObjectName, duration};

use crate::{
    cluster::{Cluster, KubeFlags},
    output::Format,
};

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
    /// Say where a Pod's volumes stand and what fixes them, or why a namespace does not go
    Explain {
        /// POD, pod/POD or namespace/NAMESPACE
        subject: explain::Subject,
    },
    /// Check Keyrail's install, components, bus, Leases, webhook trust, CAs, nodes and volumes
    Doctor,
    /// Show the names, issuer, expiry and next renewal of a Pod's certificates
    Inspect {
        #[arg(value_parser = pod_name)]
        pod: ObjectName,
    },
    /// Replace a class's generated CA, and show the progress
    RotateCa {
        #[arg(value_parser = ObjectName::typed)]
        class: ObjectName,
        /// Finish within this time, such as 2h, by restarting Pods early
        #[arg(long, value_parser = duration::parse)]
        within: Option<Duration>,
        /// Return once the rotation has begun
        #[arg(long)]
        no_wait: bool,
    },
    /// Take over from secret-operator and the Secrets Store CSI Driver. Without --yes, only show
    /// the plan
    Migrate(migrate::MigrateFlags),
    /// Print a completion script for `kubectl-keyrail`
    Completion { shell: clap_complete::Shell },
}

fn pod_name(text: &str) -> Result<ObjectName, String> {
    match text.parse()? {
        explain::Subject::Pod(name) => Ok(name),
        explain::Subject::Namespace(_) => Err("name a Pod".to_owned()),
    }
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match run(Flags::parse()).await {
        Ok(is_well) => ExitCode::from(u8::from(!is_well)),
        Err(error) => {
            anstream::eprintln!("error: {error:#}");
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
        Command::Explain { subject } => {
            output.print(&explain::explain(&cluster.await?, subject).await?)
        }
        Command::Doctor => output.print(&doctor::examine(&cluster.await?).await?),
        Command::Inspect { pod } => output.print(&inspect::inspect(&cluster.await?, &pod).await?),
        Command::RotateCa {
            class,
            within,
            no_wait,
        } => rotate::rotate(&cluster.await?, &class, within, !no_wait, output).await,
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
