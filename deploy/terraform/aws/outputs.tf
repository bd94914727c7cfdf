output "server_url" {
  description = "The URL that nodes give to node-join as --server."
  value       = module.server.url
}

output "rule" {
  description = "An entry for the chart's config.rules. It admits the pool, or every instance with the nodes' profile in this VPC if there is no pool."
  value = {
    name       = "workers"
    authorizer = "aws"
    match = merge(
      {
        account         = data.aws_caller_identity.current.account_id
        region          = data.aws_region.current.region
        vpc             = data.aws_vpc.cluster.id
        instanceProfile = module.nodes.instance_profile
      },
      var.user_data == null ? {} : { autoScalingGroup = module.nodes.pool_name },
    )
  }
}

output "pool_name" {
  description = "The Auto Scaling group's name, or null if there is no pool."
  value       = module.nodes.pool_name
}

output "instance_profile" {
  description = "The name of the nodes' instance profile."
  value       = module.nodes.instance_profile
}

output "node_role_name" {
  description = "The name of the nodes' role, to which you can attach policies."
  value       = module.nodes.role_name
}

output "node_security_group_id" {
  description = "The nodes' own security group."
  value       = module.nodes.security_group_id
}

output "control_plane_security_group_ids" {
  description = "The security groups that are taken to be the control plane's."
  value       = local.control_plane_security_group_ids
}

output "worker_security_group_ids" {
  description = "The security groups that are taken to be those of existing workers."
  value       = local.worker_security_group_ids
}

output "cluster_tag" {
  description = "NAME in the nodes' tag kubernetes.io/cluster/NAME. Karpenter's clusterName must be this."
  value       = local.cluster_tag
}

output "balancer_security_group_id" {
  description = "The balancer's security group, or null if there is no balancer."
  value       = module.server.balancer_security_group_id
}

output "balancer_dns_name" {
  description = "The name that AWS gave to the balancer, or null if there is no balancer."
  value       = module.server.balancer_dns_name
}
