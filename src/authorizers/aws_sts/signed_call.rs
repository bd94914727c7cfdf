//! The GetCallerIdentity call that a node signs and the server sends. Both build it from here, so the proof holds
//! no URL, body or header of the caller's choosing (Vault's CVE-2020-16250).

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::wire::Secret;

pub const BODY: &str = "Action=GetCallerIdentity&Version=2011-06-15";
pub const DATE_FORMAT: &str = "%Y%m%dT%H%M%SZ";

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Proof {
    pub region: String,
    pub access_key_id: String,
    pub session_token: Secret,
    /// When the call was signed, in [`DATE_FORMAT`].
    pub date: String,
    /// A signature for each STS host. The node cannot know which host the server uses, so it signs for all of them.
    pub signatures: BTreeMap<String, Secret>,
}

impl Proof {
    /// The signed headers, in their canonical order.
    pub fn headers<'a>(&'a self, host: &'a str, binding: &'a str) -> [(&'static str, &'a str); 5] {
        [
            ("content-type", "application/x-www-form-urlencoded"),
            ("host", host),
            ("x-amz-date", &self.date),
            ("x-amz-security-token", self.session_token.expose()),
            ("x-node-authorizer-binding", binding),
        ]
    }

    pub fn signed_headers(&self) -> String {
        self.headers("", "").map(|(name, _)| name).join(";")
    }

    /// The credential scope: day, region, service and terminator.
    pub fn scope(&self) -> [&str; 4] {
        [self.date.get(..8).unwrap_or_default(), &self.region, "sts", "aws4_request"]
    }

    /// The region's partition, and its STS hosts: the usual one, and the one that also has IPv6.
    pub fn endpoints(&self) -> (&'static str, [String; 2]) {
        let (partition, domains) = match self.region.as_str() {
            region if region.starts_with("cn-") => ("aws-cn", ["amazonaws.com.cn", "api.amazonwebservices.com.cn"]),
            region if region.starts_with("eusc-") => ("aws-eusc", ["amazonaws.eu", "api.amazonwebservices.eu"]),
            region if region.starts_with("us-gov-") => ("aws-us-gov", ["amazonaws.com", "api.aws"]),
            region if region.starts_with("us-iso-") => ("aws-iso", ["c2s.ic.gov", "api.aws.ic.gov"]),
            region if region.starts_with("us-isob-") => ("aws-iso-b", ["sc2s.sgov.gov", "api.aws.scloud"]),
            region if region.starts_with("eu-isoe-") => ("aws-iso-e", ["cloud.adc-e.uk", "api.cloud-aws.adc-e.uk"]),
            region if region.starts_with("us-isof-") => ("aws-iso-f", ["csp.hci.ic.gov", "api.aws.hci.ic.gov"]),
            _ => ("aws", ["amazonaws.com", "api.aws"]),
        };
        (partition, domains.map(|domain| format!("sts.{}.{domain}", self.region)))
    }
}
