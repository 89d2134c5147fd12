"""GLM: a name, then a pair of tags for each argument. From 4.7 on there are no line breaks."""

from specrouter.chat.formats.tagged_calls import TaggedCalls


def _glm(gap: str, sign: str) -> TaggedCalls:
    return TaggedCalls(
        signs=("<tool_call>", sign),
        between=gap,
        before_key=f"{gap}<arg_key>",
        after_key=f"</arg_key>{gap}<arg_value>",
        after_value="</arg_value>",
        after_call=gap,
        ends=("<|observation|>",),
    )


GLM = _glm("", "</arg_key><arg_value>")
GLM_IN_LINES = _glm("\n", "<arg_key>")
