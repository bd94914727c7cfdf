//! Who a user of the API server is, and what the user may do.

use std::collections::BTreeMap;
use std::fmt;

use k8s_openapi::api::authorization::v1::{
    ResourceAttributes, SelfSubjectAccessReview, SelfSubjectAccessReviewSpec, SubjectAccessReview,
    SubjectAccessReviewSpec, SubjectAccessReviewStatus,
};
use kube::Client;

use super::calls::{CallError, create};

/// The fingerprint of the client certificate that a user authenticated with, from the user's `extra`.
pub fn certificate_fingerprint(extra: Option<&BTreeMap<String, Vec<String>>>) -> Option<&str> {
    extra?.get("authentication.kubernetes.io/credential-id")?.iter().find_map(|id| id.strip_prefix("X509SHA256="))
}

/// Permission to do one thing.
pub struct Right {
    verb: &'static str,
    /// `RESOURCE[.GROUP][/SUBRESOURCE][@NAMESPACE][ NAME]`.
    target: String,
}

/// A user, and its groups.
#[derive(Clone, Copy)]
pub struct User<'a> {
    pub name: &'a str,
    pub groups: &'a [&'a str],
}

impl Right {
    pub fn new(verb: &'static str, target: &str) -> Self {
        Self { verb, target: target.to_owned() }
    }

    /// One right for each of the verbs, which are separated by spaces.
    pub fn each(verbs: &'static str, target: &str) -> Vec<Self> {
        verbs.split(' ').map(|verb| Self::new(verb, target)).collect()
    }

    /// Whether this process has the right.
    pub async fn is_ours(&self, client: &Client) -> Result<bool, CallError> {
        let spec = SelfSubjectAccessReviewSpec { resource_attributes: Some(self.attributes()), ..Default::default() };
        let review = SelfSubjectAccessReview { spec, ..Default::default() };
        Ok(create("review our own access", client, review).await?.status.is_some_and(|status| status.allowed))
    }

    /// Whether the user has the right, and why.
    pub async fn check_for(&self, client: &Client, user: User<'_>) -> Result<SubjectAccessReviewStatus, CallError> {
        self.check_with_extra(client, user, None).await
    }

    /// The same, for a user who has this `extra`.
    pub async fn check_with_extra(
        &self,
        client: &Client,
        user: User<'_>,
        extra: Option<BTreeMap<String, Vec<String>>>,
    ) -> Result<SubjectAccessReviewStatus, CallError> {
        let spec = SubjectAccessReviewSpec {
            extra,
            user: Some(user.name.to_owned()),
            groups: Some(user.groups.iter().map(ToString::to_string).collect()),
            resource_attributes: Some(self.attributes()),
            ..Default::default()
        };
        let review = SubjectAccessReview { spec, ..Default::default() };
        Ok(create("create a SubjectAccessReview", client, review).await?.status.unwrap_or_default())
    }

    fn attributes(&self) -> ResourceAttributes {
        let mut resource = self.target.as_str();
        let [name, namespace, subresource, group] = [' ', '@', '/', '.'].map(|separator| {
            let (rest, part) = resource.split_once(separator)?;
            resource = rest;
            Some(part.to_owned())
        });
        ResourceAttributes {
            verb: Some(self.verb.to_owned()),
            resource: Some(resource.to_owned()),
            name,
            namespace,
            subresource,
            group,
            ..ResourceAttributes::default()
        }
    }
}

impl<'a> User<'a> {
    /// `name` is `system:node:` and the node's name.
    pub const fn node(name: &'a str) -> Self {
        Self { name, groups: &["system:nodes", "system:authenticated"] }
    }
}

impl fmt::Display for Right {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.verb, self.target)
    }
}
