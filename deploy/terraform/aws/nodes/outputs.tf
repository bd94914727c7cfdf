output "instance_profile" {
  description = "The name of the nodes' instance profile."
  value       = local.instance_profile
}

output "role_name" {
  description = "The name of the nodes' role."
  value       = one(concat(aws_iam_role.nodes[*].name, data.aws_iam_instance_profile.existing[*].role_name))
}

output "security_group_id" {
  description = "The nodes' own security group."
  value       = aws_security_group.nodes.id
}

output "pool_name" {
  description = "The Auto Scaling group's name, or null."
  value       = one(aws_autoscaling_group.nodes[*].name)
}
