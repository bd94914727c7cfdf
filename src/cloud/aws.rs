//! Settings for the AWS SDK.

use std::error::Error;
use std::time::Duration;

use aws_config::default_provider::credentials::DefaultCredentialsChain;
use aws_config::environment::EnvironmentVariableRegionProvider;
use aws_config::imds::region::ImdsRegionProvider;
use aws_config::meta::region::RegionProviderChain;
use aws_config::provider_config::ProviderConfig;
use aws_config::retry::RetryConfig;
use aws_config::timeout::TimeoutConfig;
use aws_config::{BehaviorVersion, Region, SdkConfig, imds};
use aws_sdk_kms::config::interceptors::FinalizerInterceptorContextRef;
use aws_sdk_kms::config::{ConfigBag, Intercept, RuntimeComponents};
use aws_sdk_kms::error::{BoxError, ProvideErrorMetadata};

use crate::telemetry::metrics::METRICS;
use crate::text::{causes, printable};

const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(4);

/// Builds the SDK's config for `service`, which is spelled as in `AWS_ENDPOINT_URL_EC2`. If a region is given, nothing
/// is sent until the first call, so an outage cannot make this fail.
pub async fn config(service: &str, region: Option<&str>) -> SdkConfig {
    let metadata = metadata();
    let region = RegionProviderChain::first_try(region.map(|region| Region::new(region.to_owned())))
        .or_else(EnvironmentVariableRegionProvider::new())
        .or_else(ImdsRegionProvider::builder().imds_client(metadata.clone()).build())
        .region()
        .await;
    let credentials = DefaultCredentialsChain::builder().region(region.clone()).imds_client(metadata).build().await;
    let mut loader = aws_config::defaults(BehaviorVersion::latest());
    if endpoint(service).is_some() {
        // Turn dual-stack off, because the SDK refuses every call if that is combined with a custom endpoint.
        loader = loader.use_dual_stack(false);
    }
    loader
        .region(region)
        .credentials_provider(credentials)
        // Retry only once. Nodes retry for themselves, and more attempts here would only make throttling worse.
        .retry_config(RetryConfig::standard().with_max_attempts(2))
        .timeout_config(TimeoutConfig::builder().operation_attempt_timeout(ATTEMPT_TIMEOUT).build())
        .load()
        .await
}

/// A client for the metadata service that uses no proxy. The SDK's default one would send the instance's credentials
/// through it.
pub fn metadata() -> imds::Client {
    let direct = ProviderConfig::default().with_http_client(aws_smithy_http_client::Builder::new().build_http());
    imds::Client::builder().configure(&direct).build()
}

/// Counts each attempt of an SDK client, its own retries too, as a call to this API.
#[derive(Debug)]
pub struct Meter(pub &'static str);

impl Intercept for Meter {
    fn name(&self) -> &'static str {
        "Meter"
    }

    fn read_after_attempt(
        &self,
        context: &FinalizerInterceptorContextRef<'_>,
        _: &RuntimeComponents,
        _: &mut ConfigBag,
    ) -> Result<(), BoxError> {
        let reply = context.response().map(|reply| (reply.status().as_u16(), reply.body().bytes().unwrap_or_default()));
        METRICS.count_cloud_call(self.0, reply);
        Ok(())
    }
}

/// The URL that the environment gives for a service.
pub fn endpoint(service: &str) -> Option<String> {
    let variables = [format!("AWS_ENDPOINT_URL_{service}"), "AWS_ENDPOINT_URL".to_owned()];
    variables.into_iter().find_map(|name| std::env::var(name).ok().filter(|url| !url.is_empty()))
}

pub fn explain(error: &(impl ProvideErrorMetadata + Error + 'static)) -> String {
    printable(&match (error.code(), error.message()) {
        (Some(code), Some(message)) => format!("{code}: {message}"),
        _ => causes(error),
    })
}
