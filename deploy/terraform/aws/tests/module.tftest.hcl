# The module as a user calls it: what it derives, its outputs, and the input that it refuses.

mock_provider "aws" {
  mock_data "aws_caller_identity" {
    defaults = {
      account_id = "111122223333"
    }
  }

  mock_data "aws_region" {
    defaults = {
      region = "eu-west-1"
    }
  }

  mock_data "aws_instances" {
    defaults = {
      ids = ["i-0abc"]
    }
  }

  mock_data "aws_instance" {
    defaults = {
      iam_instance_profile = "control-plane"
      public_ip            = ""
    }
  }

  mock_data "aws_network_interface" {
    defaults = {
      vpc_id            = "vpc-0abc"
      subnet_id         = "subnet-0a"
      availability_zone = "eu-west-1a"
      security_groups   = ["sg-0c", "sg-0d"]
    }
  }

  mock_data "aws_security_groups" {
    defaults = {
      ids = []
    }
  }

  mock_data "aws_security_group" {
    defaults = {
      name   = "a-group"
      vpc_id = "vpc-0abc"
    }
  }

  mock_data "aws_iam_instance_profile" {
    defaults = {
      role_name = "control-plane"
    }
  }

  mock_data "aws_vpc" {
    defaults = {
      enable_dns_support   = true
      enable_dns_hostnames = true
    }
  }

  mock_resource "aws_lb" {
    defaults = {
      arn = "arn:aws:elasticloadbalancing:eu-west-1:111122223333:loadbalancer/net/join/1"
    }
  }

  mock_resource "aws_lb_target_group" {
    defaults = {
      arn = "arn:aws:elasticloadbalancing:eu-west-1:111122223333:targetgroup/join/1"
    }
  }

  mock_data "aws_ami" {
    defaults = {
      architecture     = "x86_64"
      root_device_name = "/dev/sda1"
    }
  }

  mock_data "aws_ec2_instance_type" {
    defaults = {
      supported_architectures = ["x86_64"]
    }
  }

  mock_resource "aws_launch_template" {
    defaults = {
      id             = "lt-0abc"
      latest_version = 1
    }
  }
}

variables {
  cluster_name            = "prod"
  server_name             = "join.prod.example"
  control_plane_addresses = ["10.0.1.10", "10.0.1.11"]
  instance_profile        = "nodes.prod"
  user_data               = "#cloud-config"
  node_image              = "ami-0abc"
}

run "admits_exactly_the_pool" {
  command = plan

  assert {
    condition = output.rule.match == {
      account          = "111122223333"
      region           = "eu-west-1"
      vpc              = "vpc-0abc"
      instanceProfile  = "nodes.prod"
      autoScalingGroup = "prod-workers"
    }
    error_message = "The rule must name the account, region, VPC, profile and group."
  }

  assert {
    condition     = output.server_url == "https://join.prod.example:10443"
    error_message = "The URL must have the name and port."
  }
}

# A plan for the pool alone has in it only what the pool waits for.
run "makes_the_pool_after_the_dns_record" {
  command = plan

  plan_options {
    target = [module.nodes.aws_autoscaling_group.nodes]
  }

  assert {
    condition     = module.server.record_name == "join.prod.example"
    error_message = "The pool must wait for the record."
  }
}

run "makes_only_an_identity_and_firewall_without_user_data" {
  command = plan

  variables {
    user_data  = null
    node_image = null
  }

  assert {
    condition     = output.pool_name == null && !contains(keys(output.rule.match), "autoScalingGroup") && output.instance_profile == "nodes.prod"
    error_message = "There must be a profile, and no group."
  }
}

run "leaves_alone_a_group_that_workers_share" {
  command = plan

  variables {
    node_security_group_ids = ["sg-0d"]
  }

  assert {
    condition     = output.control_plane_security_group_ids == toset(["sg-0c"])
    error_message = "The workers' group must not count as the control plane's."
  }
}

run "takes_the_control_planes_tag" {
  command = plan

  override_data {
    target = data.aws_instance.control_plane
    values = {
      iam_instance_profile = "control-plane"
      tags                 = { "kubernetes.io/cluster/prod-x7" = "owned" }
    }
  }

  assert {
    condition     = output.cluster_tag == "prod-x7" && local.tag_security_group
    error_message = "Nodes and their group must get the control plane's tag."
  }
}

run "takes_the_older_form_of_the_tag" {
  command = plan

  override_data {
    target = data.aws_instance.control_plane
    values = {
      iam_instance_profile = "control-plane"
      tags                 = { KubernetesCluster = "prod-x7" }
    }
  }

  assert {
    condition     = output.cluster_tag == "prod-x7"
    error_message = "Nodes must get the control plane's tag."
  }
}

run "looks_for_no_worker_by_a_tag_that_the_control_plane_lacks" {
  command = plan

  assert {
    condition     = output.cluster_tag == "prod" && length(data.aws_instances.cluster) == 0
    error_message = "Instances with that tag may be another cluster's."
  }
}

run "refuses_to_choose_between_two_tags" {
  command = plan

  override_data {
    target = data.aws_instance.control_plane
    values = {
      iam_instance_profile = "control-plane"
      tags                 = { "kubernetes.io/cluster/a" = "owned", "kubernetes.io/cluster/b" = "owned" }
    }
  }

  expect_failures = [data.aws_security_groups.tagged]
}

run "refuses_another_clusters_tag" {
  command = plan

  variables {
    cluster_tag = "staging"
  }

  override_data {
    target = data.aws_instance.control_plane
    values = {
      iam_instance_profile = "control-plane"
      tags                 = { "kubernetes.io/cluster/prod-x7" = "owned" }
    }
  }

  expect_failures = [data.aws_security_groups.tagged]
}

run "refuses_a_wildcard_as_the_tag" {
  command = plan

  variables {
    cluster_tag = "*"
  }

  expect_failures = [var.cluster_tag]
}

run "leaves_the_tag_to_an_attached_group_that_has_it" {
  command = plan

  variables {
    node_security_group_ids = ["sg-0e"]
  }

  override_data {
    target = data.aws_instance.control_plane
    values = {
      iam_instance_profile = "control-plane"
      tags                 = { "kubernetes.io/cluster/prod-x7" = "owned" }
    }
  }

  override_data {
    target = data.aws_security_groups.tagged
    values = {
      ids = ["sg-0e"]
    }
  }

  assert {
    condition     = !local.tag_security_group
    error_message = "An instance must have only one tagged group."
  }
}

run "leaves_the_tag_to_cluster_apis_group" {
  command = plan

  variables {
    user_data = null
  }

  override_data {
    target = data.aws_instance.control_plane
    values = {
      iam_instance_profile = "control-plane"
      tags                 = { "sigs.k8s.io/cluster-api-provider-aws/role" = "control-plane" }
    }
  }

  assert {
    condition     = !local.tag_security_group
    error_message = "An instance must have only one tagged group."
  }
}

run "warns_of_two_attached_groups_with_the_tag" {
  command = plan

  variables {
    node_security_group_ids = ["sg-0e", "sg-0f"]
  }

  override_data {
    target = data.aws_security_groups.tagged
    values = {
      ids = ["sg-0e", "sg-0f"]
    }
  }

  expect_failures = [check.one_tagged_security_group]
}

run "opens_the_tagged_group_of_a_worker" {
  command = plan

  override_data {
    target = data.aws_instances.cluster
    values = {
      ids = ["i-0e"]
    }
  }

  override_data {
    target = data.aws_instances.by_group
    values = {
      ids = ["i-0e"]
    }
  }

  override_data {
    target = data.aws_instance.control_plane
    values = {
      iam_instance_profile = "control-plane"
      tags                 = { "kubernetes.io/cluster/prod-x7" = "owned" }
    }
  }

  override_data {
    target = data.aws_security_groups.tagged
    values = {
      ids = ["sg-0e"]
    }
  }

  assert {
    condition     = output.worker_security_group_ids == toset(["sg-0e"]) && local.tag_security_group
    error_message = "The worker's group must be found."
  }
}

run "passes_over_a_bastion" {
  command = plan

  override_data {
    target = data.aws_instances.cluster
    values = {
      ids = ["i-0e"]
    }
  }

  override_data {
    target = data.aws_instances.by_group
    values = {
      ids = ["i-0e"]
    }
  }

  override_data {
    target = data.aws_instance.control_plane
    values = {
      iam_instance_profile = "control-plane"
      tags                 = { "kubernetes.io/cluster/prod-x7" = "owned" }
    }
  }

  override_data {
    target = data.aws_security_groups.tagged
    values = {
      ids = ["sg-0e"]
    }
  }

  override_data {
    target = data.aws_security_group.workers
    values = {
      name   = "bastion.prod"
      vpc_id = "vpc-0abc"
    }
  }

  assert {
    condition     = length(output.worker_security_group_ids) == 0
    error_message = "A bastion is not a worker."
  }
}

run "opens_no_workers_group_if_asked" {
  command = plan

  variables {
    worker_security_group_ids = []
  }

  override_data {
    target = data.aws_instance.control_plane
    values = {
      iam_instance_profile = "control-plane"
      tags                 = { "kubernetes.io/cluster/prod-x7" = "owned" }
    }
  }

  override_data {
    target = data.aws_security_groups.tagged
    values = {
      ids = ["sg-0e"]
    }
  }

  assert {
    condition     = length(output.worker_security_group_ids) == 0
    error_message = "No group may be opened."
  }
}

run "does_not_open_the_control_plane_as_a_worker" {
  command = plan

  variables {
    worker_security_group_ids = ["sg-0c", "sg-0e"]
  }

  assert {
    condition     = output.worker_security_group_ids == toset(["sg-0e"])
    error_message = "The control plane's group must keep its short list of ports."
  }
}

run "refuses_a_workers_group_in_another_vpc" {
  command = plan

  variables {
    worker_security_group_ids = ["sg-0e"]
  }

  override_data {
    target = data.aws_security_group.workers
    values = {
      vpc_id = "vpc-0f"
    }
  }

  expect_failures = [data.aws_security_group.workers]
}

run "shortens_a_long_cluster_name" {
  command = plan

  variables {
    cluster_name = "_Prod_EU.a-very-long-name.clusters.example.com"
  }

  assert {
    condition     = can(regex("^[a-z][a-z0-9-]{0,30}[a-z0-9]$", local.name))
    error_message = "The name must be valid for a balancer."
  }
}

run "brackets_an_ipv6_address" {
  command = plan

  variables {
    server_name = "fd00::1"
  }

  assert {
    condition     = output.server_url == "https://[fd00::1]:10443" && output.balancer_dns_name == null
    error_message = "An address needs no balancer."
  }
}

run "refuses_an_address_with_no_instance" {
  command = plan

  override_data {
    target = data.aws_instances.by_address
    values = {
      ids = []
    }
  }

  expect_failures = [data.aws_instances.by_address]
}

run "refuses_an_address_with_two_instances" {
  command = plan

  override_data {
    target = data.aws_instances.by_address
    values = {
      ids = ["i-01", "i-02"]
    }
  }

  expect_failures = [data.aws_instances.by_address]
}

run "refuses_an_instance_with_no_profile" {
  command = plan

  override_data {
    target = data.aws_instance.control_plane
    values = {
      iam_instance_profile = ""
    }
  }

  expect_failures = [data.aws_instance.control_plane]
}

run "refuses_the_control_planes_profile" {
  command = plan

  variables {
    instance_profile = "control-plane"
  }

  expect_failures = [data.aws_instance.control_plane]
}

run "refuses_a_subnet_in_another_vpc" {
  command = plan

  variables {
    subnet_ids = ["subnet-0f"]
  }

  override_data {
    target = data.aws_subnet.nodes
    values = {
      vpc_id = "vpc-0f"
    }
  }

  expect_failures = [data.aws_subnet.nodes]
}

run "refuses_a_root_device_that_is_not_the_images" {
  command = plan

  variables {
    user_data        = null
    node_root_device = "/dev/xvda"
  }

  expect_failures = [data.aws_ami.root_device]
}

run "accepts_the_images_root_device" {
  command = plan

  variables {
    user_data        = null
    node_root_device = "/dev/sda1"
  }

  assert {
    condition     = length(data.aws_ami.root_device) == 1
    error_message = "The image must be read."
  }
}

run "refuses_a_url_as_the_server_name" {
  command = plan

  variables {
    server_name = "https://join.prod.example"
  }

  expect_failures = [var.server_name]
}

run "refuses_a_zone_for_a_whole_domain" {
  command = plan

  variables {
    server_name = "example.com"
  }

  expect_failures = [var.server_name]
}

run "refuses_etcd_as_the_api_server" {
  command = plan

  variables {
    api_server_port = 2379
  }

  expect_failures = [var.api_server_port]
}

run "refuses_a_range_that_includes_etcd" {
  command = plan

  variables {
    extra_control_plane_ports = [{ protocol = "tcp", from = 2000, to = 3000 }]
  }

  expect_failures = [var.extra_control_plane_ports]
}

run "refuses_a_pool_with_no_image" {
  command = plan

  variables {
    node_image = null
  }

  expect_failures = [var.node_image]
}

run "refuses_empty_user_data" {
  command = plan

  variables {
    user_data = ""
  }

  expect_failures = [var.user_data]
}

run "refuses_a_private_key_in_user_data" {
  command = plan

  variables {
    user_data = "#cloud-config\n# -----BEGIN EC PRIVATE KEY-----"
  }

  expect_failures = [var.user_data]
}

run "refuses_a_zone_that_hides_instance_names" {
  command = plan

  variables {
    server_name = "eu-west-1.compute.internal"
  }

  expect_failures = [var.server_name]
}

run "refuses_no_control_plane" {
  command = plan

  variables {
    control_plane_addresses = []
  }

  expect_failures = [var.control_plane_addresses]
}

run "refuses_a_wildcard_role" {
  command = plan

  variables {
    assume_role_arns = ["arn:aws:iam::444455556666:role/*"]
  }

  expect_failures = [var.assume_role_arns]
}

run "refuses_a_maximum_below_the_initial_size" {
  command = plan

  variables {
    max_size = 1
  }

  expect_failures = [var.max_size]
}
