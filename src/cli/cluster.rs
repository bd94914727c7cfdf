//! The flags that say which cluster an admin's command is for.

use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Cluster {
    /// The kubeconfig of the cluster [default: $KUBECONFIG, ~/.kube/config, or the pod's account]
    #[arg(long, value_name = "FILE", global = true)]
    kubeconfig: Option<PathBuf>,

    /// The kubeconfig's context [default: its current one]
    #[arg(long, value_name = "NAME", global = true)]
    context: Option<String>,
}

impl Cluster {
    /// The name that the kubeconfig has for the cluster.
    pub fn name(&self) -> Option<String> {
        let file = crate::kube::read_kubeconfig(self.kubeconfig.as_deref()).ok()?;
        Some(crate::kube::current_cluster(&file, self.context.as_deref())?.name.clone())
    }

    pub async fn config(&self) -> anyhow::Result<::kube::Config> {
        crate::kube::user_config(self.kubeconfig.as_deref(), self.context.clone()).await
    }

    pub async fn connect(&self) -> anyhow::Result<::kube::Client> {
        crate::kube::client(self.config().await?)
    }
}
