//! Finds the instance that this process runs on. The kops server admitted only machines of its own account and VPC.

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::authorizers::aws::ec2::Ec2;
use crate::authorizers::aws::schema::is_region;
use crate::cloud::aws;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct OwnInstance {
    pub account_id: String,
    pub region: String,
    instance_id: String,
    #[serde(skip)]
    pub vpc: String,
}

impl OwnInstance {
    pub async fn find() -> Result<Self> {
        let text = aws::metadata().get("/latest/dynamic/instance-identity/document").await;
        let text = text.context("cannot ask the metadata service")?;
        let own = serde_json::from_str(text.as_ref()).ok().filter(|own: &Self| is_region(&own.region));
        let own = own.context("the metadata service gave no identity document")?;
        let mut answers = Ec2::new(&own.region, None).await.describe(vec![own.instance_id.clone()]).await;
        let found = answers.remove(&own.instance_id).transpose().map_err(anyhow::Error::msg)?;
        let vpc = found.flatten().and_then(|instance| instance.vpc);
        Ok(Self { vpc: vpc.with_context(|| format!("EC2 gives no VPC for {}", own.instance_id))?, ..own })
    }
}
