//! DescribeInstances. No other file touches the EC2 SDK.

use std::collections::HashMap;
use std::net::IpAddr;
use std::time::Duration;

use aws_config::sts::AssumeRoleProvider;
use aws_sdk_ec2::Client;
use aws_sdk_ec2::config::interceptors::{
    AfterDeserializationInterceptorContextRef, BeforeDeserializationInterceptorContextMut,
};
use aws_sdk_ec2::config::{ConfigBag, Intercept, RuntimeComponents, SharedCredentialsProvider};
use aws_sdk_ec2::error::{BoxError, ProvideErrorMetadata, SdkError};
use aws_sdk_ec2::operation::describe_instances::DescribeInstancesError;
use aws_sdk_ec2::operation::describe_instances::builders::DescribeInstancesFluentBuilder as Query;
use aws_sdk_ec2::types::{self, Filter};
use aws_smithy_types::body::SdkBody;
use http_body_util::Limited;
use jiff::Timestamp;
use tokio::time::Instant;

use super::accounts::Access;
use super::instance::Instance;
use crate::cloud::aws;
use crate::cloud::cache::Cache;
use crate::limits::RateLimiter;

/// The time allowed for one batch, including all of its pages and fall-back calls.
const BATCH_TIMEOUT: Duration = Duration::from_secs(12);

/// How long STS's answer about our account is reused. It covers one batch only, because the credentials can change to
/// another account's while we run.
const ACCOUNT_LIFETIME: Duration = Duration::from_secs(1);

/// The largest reply that is read. A page of 200 instances with many interfaces and tags is under 10 MiB.
const LARGEST_REPLY: usize = 24 << 20;

/// How many pages are read beyond one for each instance. A filtered call can return empty pages.
const SPARE_PAGES: usize = 50;

type InstancesById = HashMap<String, Instance>;

/// For each ID: the instance, `None` if EC2 does not know it, or why EC2 could not be asked.
pub type Answers = HashMap<String, Result<Option<Instance>, String>>;

type Error = Box<SdkError<DescribeInstancesError>>;

pub struct Ec2 {
    client: Client,
    sts: aws_sdk_sts::Client,
    /// The account that the credentials are for.
    account: Cache<Result<String, String>>,
    /// Limits how often a failed batch is split in two, since each split costs more calls.
    splits: RateLimiter,
    region: String,
}

impl Ec2 {
    /// Nothing is sent until the first call, so this cannot fail for an outage.
    pub async fn new(region: &str, access: Option<&Access>) -> Self {
        let mut for_ec2 = aws::config("EC2", Some(region)).await;
        let mut for_sts = aws::config("STS", Some(region)).await;
        if let Some(access) = access {
            let mut role =
                AssumeRoleProvider::builder(&access.role_arn).session_name("node-authorizer").configure(&for_sts);
            if let Some(id) = &access.external_id {
                role = role.external_id(id);
            }
            let role = SharedCredentialsProvider::new(role.build().await);
            for_ec2 = for_ec2.into_builder().credentials_provider(role.clone()).build();
            for_sts = for_sts.into_builder().credentials_provider(role).build();
        }
        let for_ec2 =
            aws_sdk_ec2::config::Builder::from(&for_ec2).interceptor(aws::Meter("ec2")).interceptor(WholeReply).build();
        let client = Client::from_conf(for_ec2);
        let sts = aws_sdk_sts::Client::new(&for_sts);
        Self {
            client,
            sts,
            account: Cache::new(Duration::ZERO),
            splits: RateLimiter::new(1, 20),
            region: region.to_owned(),
        }
    }

    /// The account whose instances this can see.
    pub async fn account(&self) -> Result<String, String> {
        let ask = |sts: aws_sdk_sts::Client| async move {
            let identity = sts.get_caller_identity().send().await.map_err(|error| aws::explain(&error))?;
            identity.account.ok_or_else(|| "it gave no account".to_owned())
        };
        let account = self.account.get(|_, age| age < ACCOUNT_LIFETIME, || ask(self.sts.clone())).await;
        account.map_err(|cause| format!("sts:GetCallerIdentity: {cause}"))
    }

    /// Asks about all of `ids`, and has an answer for each.
    ///
    /// A filter leaves unknown IDs out, where `InstanceIds` fails the whole call. But while a zone is down, calls can
    /// fail if they name no ID, or an instance in that zone. That is when nodes in the other zones most need to join,
    /// so a batch that fails is asked again by ID, and then in halves.
    pub async fn describe(&self, ids: Vec<String>) -> Answers {
        let deadline = Instant::now() + BATCH_TIMEOUT;
        let mut answers = Answers::new();
        let mut batches = vec![ids];
        let mut is_first = true;
        while let Some(mut ids) = batches.pop() {
            let call =
                async { if is_first { self.by_filter(ids.clone()).await } else { self.by_id(ids.clone()).await } };
            let outcome = tokio::time::timeout_at(deadline, call).await;
            let may_be_a_zone = matches!(&outcome, Ok(Err(error)) if is_server_fault(error));
            if std::mem::take(&mut is_first) && may_be_a_zone {
                batches.push(ids);
            } else if may_be_a_zone && ids.len() > 1 && self.splits.take(std::time::Instant::now()) {
                batches.extend([ids.split_off(ids.len() / 2), ids]);
            } else {
                let mut found = outcome
                    .map_err(|_| format!("no answer in {BATCH_TIMEOUT:?}"))
                    .and_then(|reply| reply.map_err(|error| aws::explain(&*error)))
                    .map_err(|cause| format!("ec2:DescribeInstances in {}: {cause}", self.region));
                for id in ids {
                    let answer = found.as_mut().map(|found| found.remove(&id)).map_err(|cause| cause.clone());
                    answers.insert(id, answer);
                }
            }
        }
        answers
    }

    async fn by_filter(&self, ids: Vec<String>) -> Result<InstancesById, Error> {
        let count = ids.len();
        let filter = Filter::builder().name("instance-id").set_values(Some(ids)).build();
        pages(self.client.describe_instances().filters(filter).max_results(1000), count).await
    }

    async fn by_id(&self, mut ids: Vec<String>) -> Result<InstancesById, Error> {
        // Stop when no ID is left, because a call with no IDs would list the whole account.
        while !ids.is_empty() {
            match pages(self.client.describe_instances().set_instance_ids(Some(ids.clone())), ids.len()).await {
                Err(error) if error.code() == Some("InvalidInstanceID.NotFound") => {
                    let asked = ids.len();
                    ids.retain(|id| !error.message().is_some_and(|message| message.contains(id)));
                    if ids.len() == asked {
                        return Err(error);
                    }
                }
                outcome => return outcome,
            }
        }
        Ok(InstancesById::new())
    }
}

/// Refuses a reply that is too large or cut short. The SDK alone reads a reply of any size, and treats a truncated one
/// as complete, with fewer instances or tags.
#[derive(Debug)]
struct WholeReply;

impl Intercept for WholeReply {
    fn name(&self) -> &'static str {
        "WholeReply"
    }

    fn modify_before_deserialization(
        &self,
        context: &mut BeforeDeserializationInterceptorContextMut<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let reply = context.response_mut();
        *reply.body_mut() = SdkBody::from_body_1_x(Limited::new(reply.take_body(), LARGEST_REPLY));
        Ok(())
    }

    fn read_after_deserialization(
        &self,
        context: &AfterDeserializationInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let reply = context.response();
        let is_whole =
            reply.body().bytes().is_some_and(|body| body.trim_ascii_end().ends_with(b"</DescribeInstancesResponse>"));
        if is_whole || !reply.status().is_success() {
            Ok(())
        } else {
            Err(format!("the reply is not a whole DescribeInstancesResponse of up to {} MiB", LARGEST_REPLY >> 20)
                .into())
        }
    }
}

fn is_server_fault(error: &Error) -> bool {
    let is_5xx = error.raw_response().is_some_and(|response| response.status().is_server_error());
    is_5xx && error.code() != Some("RequestLimitExceeded")
}

async fn pages(query: Query, instances: usize) -> Result<InstancesById, Error> {
    let mut pages = query.into_paginator().send();
    let mut found = InstancesById::new();
    for _ in 0..=instances + SPARE_PAGES {
        let Some(page) = pages.try_next().await? else { return Ok(found) };
        for reservation in page.reservations() {
            for instance in reservation.instances() {
                found.extend(text(instance.instance_id()).map(|id| (id, convert(reservation.owner_id(), instance))));
            }
        }
    }
    Err(SdkError::construction_failure("the reply's pages do not end").into())
}

fn convert(owner: Option<&str>, instance: &types::Instance) -> Instance {
    let mut own = vec![instance.private_ip_address(), instance.ipv6_address()];
    let mut movable = vec![instance.public_ip_address()];
    for interface in instance.network_interfaces() {
        own.push(interface.private_ip_address());
        own.extend(interface.ipv6_addresses().iter().map(|address| address.ipv6_address()));
        for address in interface.private_ip_addresses() {
            movable.extend([address.private_ip_address(), address.association().and_then(|public| public.public_ip())]);
        }
    }
    let tags = instance.tags().iter().filter_map(|tag| Some((text(tag.key())?, text(tag.value()).unwrap_or_default())));
    let root = instance.block_device_mappings().iter().find(|disk| disk.device_name() == instance.root_device_name());
    Instance {
        root_attached_at: root.and_then(|disk| Timestamp::from_second(disk.ebs()?.attach_time()?.secs()).ok()),
        owner: text(owner),
        state: text(instance.state().and_then(|state| state.name()).map(|name| name.as_str())),
        launched_at: instance.launch_time().and_then(|time| Timestamp::from_second(time.secs()).ok()),
        zone: text(instance.placement().and_then(|placement| placement.availability_zone())),
        instance_type: text(instance.instance_type().map(|kind| kind.as_str())),
        is_spot: instance.instance_lifecycle() == Some(&types::InstanceLifecycleType::Spot),
        vpc: text(instance.vpc_id()),
        subnet: text(instance.subnet_id()),
        image: text(instance.image_id()),
        profile_arn: text(instance.iam_instance_profile().and_then(|profile| profile.arn())),
        tags: tags.collect(),
        private_dns_name: text(instance.private_dns_name()),
        own_addresses: addresses(own),
        movable_addresses: addresses(movable),
        movable_names: instance
            .network_interfaces()
            .iter()
            .map(|interface| interface.private_dns_name())
            .chain([instance.public_dns_name()])
            .filter_map(text)
            .collect(),
    }
}

/// Treats empty text as missing, because EC2 sends an empty element for a part that it does not have yet.
fn text(value: Option<&str>) -> Option<String> {
    value.filter(|value| !value.is_empty()).map(str::to_owned)
}

fn addresses(texts: Vec<Option<&str>>) -> Vec<IpAddr> {
    texts.into_iter().filter_map(|text| text?.parse().ok()).collect()
}
