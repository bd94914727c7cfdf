//! The `accounts` setting, which says how to ask EC2 in accounts other than the server's own.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};
use schemars::JsonSchema;
use serde::Deserialize;

use super::schema::is_account;
use crate::authorizers::entry::AuthorizerSettings;
use crate::settings::{SettingProblem, ensure_at};

pub type Accounts = BTreeMap<String, Access>;

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct Access {
    pub(super) role_arn: String,
    pub(super) external_id: Option<String>,
}

/// Merges the `accounts` of all these authorizers, since they share one inventory.
pub fn combine(all: &[&dyn AuthorizerSettings]) -> Result<Accounts> {
    let mut accounts = Accounts::new();
    for (account, access) in all.iter().filter_map(|settings| settings.shared()?.downcast_ref::<Accounts>()).flatten() {
        ensure_at!(
            is_account(account)
                && access.role_arn.starts_with("arn:")
                && access.role_arn.contains(&format!(":iam::{account}:role/")),
            "accounts",
            "{account:?} must be twelve digits, and its roleArn a role in that account"
        );
        let earlier = accounts.insert(account.clone(), access.clone());
        ensure!(
            earlier.is_none_or(|earlier| earlier == *access),
            SettingProblem::from(format!("aws and aws-sts differ on the account {account}")).under("accounts")
        );
    }
    Ok(accounts)
}
