"""Mg²⁺ at the phosphate of an RNA dinucleotide."""
