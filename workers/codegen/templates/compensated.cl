// Kahan's sum. The error of an infinite total would be NaN, so it is dropped.
void add_compensated_{{ type }}({{ type }} *total, {{ type }} *error, {{ type }} value)
{
    const {{ type }} corrected = value - *error, sum = *total + corrected;
    *error = fabs(sum) < ({{ type }})INFINITY ? (sum - *total) - corrected : ({{ type }})0;
    *total = sum;
}
